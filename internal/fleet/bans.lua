-- The fleet's bans: a key for each, and a log of the prefixes whose ban has changed. The head numbers
-- the log's last entry, under an epoch that changes when the store has lost its data.
--
-- ARGV: the keys' stem, an epoch to use if there is none, the operation, and its arguments.
-- Reply: the epoch, the head's number, the count of bad entries, a result, and for the operations that
-- read, three strings for each ban: its prefix, its PTTL and its value.
local stem, operation = ARGV[1], ARGV[3]
local head, log, ban, lifted = stem .. 'head', stem .. 'log', stem .. 'ban:', stem .. 'lifted:'
local DAY, LOG_LENGTH, BATCH = 86400, 65536, 1000
local bad = 0

for key, wanted in pairs({ [head] = 'hash', [log] = 'list' }) do
  local kind = redis.call('TYPE', key).ok
  if kind ~= wanted and kind ~= 'none' then
    bad = bad + redis.call('DEL', key)
  end
end
local epoch, number = unpack(redis.call('HMGET', head, 'epoch', 'number'))
number = number and #number < 16 and tonumber(string.match(number, '^%d+$'))
if not epoch or not number then
  bad = bad + redis.call('DEL', head)
  epoch, number = ARGV[2], 0
  redis.call('DEL', log)
  redis.call('HSET', head, 'epoch', epoch, 'number', 0)
end
if redis.call('TTL', head) < 29 * DAY then
  redis.call('EXPIRE', head, 30 * DAY)
end

local reply, result = { epoch, '', '', '' }, ''

local function describe(prefix)
  local value = redis.pcall('GETRANGE', ban .. prefix, 0, 2047)
  reply[#reply + 1] = string.sub(prefix, 1, 64)
  reply[#reply + 1] = string.format('%d', redis.call('PTTL', ban .. prefix))
  reply[#reply + 1] = type(value) == 'string' and value or ''
end

if operation == 'follow' then -- the changes after a number; the result is the number reached
  local from = tonumber(ARGV[5])
  local behind = number - from
  if ARGV[4] == epoch and behind >= 0 and behind <= redis.call('LLEN', log) then
    local count = math.min(behind, BATCH)
    for _, prefix in ipairs(count > 0 and redis.call('LRANGE', log, -behind, count - behind - 1) or {}) do
      describe(prefix)
    end
    result = string.format('%d', from + count)
  end
elseif operation == 'list' then -- from a cursor; the result is the next one
  local page = redis.call('SCAN', ARGV[4], 'MATCH', ban .. '*', 'COUNT', BATCH)
  for _, key in ipairs(page[2]) do
    describe(string.sub(key, #ban + 1))
  end
  result = page[1]
else -- ban, restore or unban, with a prefix, milliseconds and a value each; the result has a digit for each
  local changed = {}
  for i = 4, #ARGV, 3 do
    local prefix, key = ARGV[i], ban .. ARGV[i]
    local write = operation ~= 'restore' or redis.call('EXISTS', key, lifted .. prefix) == 0
    changed[#changed + 1] = write and 1 or 0
    if operation == 'unban' then
      changed[#changed] = redis.call('DEL', key)
      redis.call('SET', lifted .. prefix, '', 'EX', 7 * DAY) -- so that no host restores it
    elseif write and ARGV[i + 1] == '0' then
      redis.call('SET', key, ARGV[i + 2])
    elseif write then
      redis.call('SET', key, ARGV[i + 2], 'PX', ARGV[i + 1])
    end
    if write then
      if operation == 'ban' then
        redis.call('DEL', lifted .. prefix)
      end
      redis.call('RPUSH', log, prefix)
      number = number + 1
    end
  end
  redis.call('HSET', head, 'number', string.format('%d', number))
  redis.call('LTRIM', log, -LOG_LENGTH, -1)
  redis.call('EXPIRE', log, DAY)
  result = table.concat(changed)
end

reply[2], reply[3], reply[4] = string.format('%d', number), tostring(bad), result
return reply
