-- Pays one host's usage into the sources' shared buckets, and answers how far each is overdrawn.
--
-- ARGV: the keys' stem, the host, and for each meter: its name, its constants, its sources.
-- Reply: the members, the count of bad entries, and a float for each source: the seconds by which it
-- is overdrawn, 0 if it only has arrears, or -1.
local stem = ARGV[1]
local clock = redis.call('TIME')
local now = clock[1] + clock[2] / 1e6
local pack, unpack_from, min, max = struct.pack, struct.unpack, math.min, math.max
local bad = 0

local members = stem .. 'members'
if type(redis.pcall('ZADD', members, now, ARGV[2])) == 'table' then
  bad = bad + redis.call('DEL', members)
  redis.call('ZADD', members, now, ARGV[2])
end
redis.call('ZREMRANGEBYSCORE', members, '-inf', now - 3)
redis.call('ZREMRANGEBYSCORE', members, now + 1, '+inf') -- the clock has stepped back
redis.call('EXPIRE', members, 10)

local FREE, HELD = pack('<f', -1), pack('<f', 0)
local answers, lifetimes = {}, {}
for m = 3, #ARGV, 3 do
  local meter, sources = stem .. 'use:' .. ARGV[m] .. ':', ARGV[m + 2]
  -- In tokens, apart from rate. hold < line < ceiling.
  local rate, lag, hold, line, ceiling, most_arrears = unpack_from('<dddddd', ARGV[m + 1])
  local keys, usage, at = {}, {}, 1
  while at <= #sources do
    local prefix, seconds
    prefix, seconds, at = unpack_from('<Bc0f', sources, at)
    keys[#keys + 1] = meter .. prefix
    usage[#keys] = seconds * rate
  end

  for i, value in ipairs(redis.call('MGET', unpack(keys))) do
    local used, debt, arrears, refill = usage[i], 0, 0, lag
    if value then
      local written, its_rate, owed, overdue = -1
      if #value == 32 then
        written, its_rate, owed, overdue = unpack_from('<dddd', value)
      end
      if not (written > 0 and owed >= 0 and owed < 2 ^ 63 and overdue >= 0 and overdue < 2 ^ 63) then
        bad = bad + redis.call('DEL', keys[i])
      elseif written <= now then -- otherwise the clock has stepped back, and the debt is forgiven
        debt, arrears, refill = min(owed, ceiling + most_arrears), min(overdue, most_arrears), (now - written) * rate
        if its_rate ~= rate then -- nobody owes more than one new burst
          debt, arrears = min(debt, hold), 0
        end
      end
    end

    debt = debt + used - refill
    if arrears > 0 and debt < hold then -- arrears come before the burst refills
      local paid = min(arrears, hold - debt)
      debt, arrears = debt + paid, arrears - paid
    end
    debt = max(debt, used - lag, 0) -- refill from before the usage began cannot pay for it
    if debt > ceiling then
      local deferred = min(debt - ceiling, most_arrears - arrears)
      debt, arrears = debt - deferred, arrears + deferred
    end

    if used > 0 then
      local seconds = math.floor((debt + arrears) / rate) + 2
      lifetimes[seconds] = lifetimes[seconds] or string.format('%d', seconds)
      redis.call('SET', keys[i], pack('<dddd', now, rate, debt, arrears), 'EX', lifetimes[seconds])
    end
    answers[#answers + 1] = debt > line and pack('<f', (debt - line) / rate) or arrears > 0 and HELD or FREE
  end
end
return { tostring(redis.call('ZCARD', members)), tostring(bad), table.concat(answers) }
