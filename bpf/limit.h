/* One rule's verdict on one packet: its buckets, who goes first in them, and second chances. */
#pragma once

#include "bans.h"
#include "connection.h"
#include "regulars.h"

/* The least standing that the shared buckets now admit, above the meter that asks the most.
 * Packed so that the greater of two is the stricter.
 */
enum {
	PRESSURE_SHIFT = 4,
	PRESSURE_METER = 15,
	PRESSURE_NONE = 0
};

INLINE __u32 pressure_of(meter_t *meter, __u32 kind, __u64 owed)
{
	__u32 standing = STANDING_CALM;

#pragma unroll
	for (; standing < STANDINGS; standing++)
		if (owed <= meter->depth[standing])
			break;
	return standing << PRESSURE_SHIFT | kind;
}

/* A bucket is full, for this purpose, if it owes nothing but this packet. */
INLINE bool is_full(const struct judge *judge, __u32 unit)
{
	return judge->state->total[unit] <= (judge->packet->now | WORD_FLAGS) ||
	       (uses(USES_PRECISE_CLOCK) &&
		judge->state->total[unit] <= (judge->packet->precise_now | WORD_FLAGS));
}

GLOBAL __u32 other_pressure(const struct packet *packet, __u32 index, __u32 pressure)
{
	rule_t *rule = rule_at(index);

	for (__u32 kind = METER_SUBNET_PACKETS; rule && kind <= METER_TOTAL_BYTES; kind++) {
		if (kind == METER_TOTAL_PACKETS || !has(rule, kind))
			continue;
		meter_t *meter = &rule->meter[kind];
		__u64 owed = operate(packet, index, kind, CHECK, meter->depth[STANDING_STRANGER]);
		__u32 own = pressure_of(meter, kind, owed);

		pressure = pressure + own - lesser(pressure, own);
	}
	return pressure;
}

INLINE __u32 shared_pressure(const struct judge *judge)
{
	rule_t *rule = judge->rule;
	__u32 pressure = PRESSURE_NONE;

	if (has(rule, METER_TOTAL_PACKETS))
		pressure = pressure_of(&rule->meter[METER_TOTAL_PACKETS], METER_TOTAL_PACKETS,
				       operate_quickly(judge, METER_TOTAL_PACKETS, CHECK, 0));
	if (rule->meters & (SUBNET_METERS | 1 << METER_TOTAL_BYTES))
		pressure = other_pressure(judge->packet, judge->index, pressure);
	if (is_full(judge, 0) && is_full(judge, 1))
		note_calm(&judge->state->flood, moment(judge->packet->now));
	return pressure;
}

GLOBAL int note_subnet_refusal(const struct packet *packet, __u32 index, __u32 kind)
{
	rule_t *rule = rule_at(index);
	meter_t *meter = meter_at(rule, kind);
	struct rule_state *state = rule ? entry(&rule_states, rule->slot) : NULL;

	if (!packet || !meter || !state)
		return 0;
	struct bucket_key key = key_of(packet, meter, meter->id);
	struct bucket *bucket = bpf_map_lookup_elem(&buckets, &key);
	__u32 now = moment(packet->now);

	if (bucket)
		note_refusal(&bucket->flood, now);
	if (state->subnet_refused_at < now) {
		if (state->subnet_refused_at + FLOOD_HOLD_MOMENTS <= now ||
		    !state->subnet_refused_at)
			state->subnet_flood_since = now;
		state->subnet_refused_at = now;
	}
	return 0;
}

INLINE __u32 refuse(const struct judge *judge, __u32 kind)
{
	if (kind <= METER_SOURCE_BYTES) {
		if (uses(USES_AUTO_BAN) && judge->rule->ban_for)
			strike(judge->packet, judge->index);
	} else if (kind <= METER_SUBNET_BYTES) {
		note_subnet_refusal(judge->packet, judge->index, kind);
	} else if (judge->state) {
		note_refusal(&judge->state->flood, moment(judge->packet->now));
	}
	return REASON_SOURCE_RATE + kind;
}

INLINE bool judge_with(struct judge *judge, const struct packet *packet, __u32 index)
{
	judge->packet = packet;
	judge->index = index;
	judge->rule = rule_at(index);
	judge->tally = judge->rule ? entry(&tallies, judge->rule->slot) : NULL;
	judge->state = NULL;
	return packet && judge->rule && judge->tally;
}

/* Charges a packet that the shared buckets admit at its standing. Returns the meter that refused.
 */
GLOBAL __u32 admit(const struct packet *packet, __u32 index, __u32 standing, __u32 pressed)
{
	struct judge judge;

	if (!judge_with(&judge, packet, index))
		return pressed;
	judge.state = entry(&rule_states, judge.rule->slot);

	__u32 share = is_total(pressed & 7) ? METER_TOTAL_SHARE : METER_SUBNET_SHARE;
	__u64 share_depth = judge.rule->meter[share].depth[STANDING_SHARE];

	if (standing == STANDING_SHARE &&
	    operate(packet, index, share, TAKE, share_depth) > share_depth)
		return pressed;

	__u32 refuser = pay_each(packet, index, limit_meters(judge.rule), standing);

	if (refuser != PAID && standing == STANDING_SHARE)
		operate(packet, index, share, REFUND, 0);
	if (refuser == PAID && judge.state)
		learn(&judge, false);
	return refuser;
}

/* Judges a packet while a shared bucket is running low. */
INLINE __u32 ration(const struct judge *judge, __u32 pressure, __u32 connection)
{
	__u32 needed = pressure >> PRESSURE_SHIFT, pressed = pressure & PRESSURE_METER;
	__u32 standing = connection == CONNECTION_OPEN ?
				 STANDING_REGULAR :
				 standing_of(judge->packet, judge->rule, judge->index, true);

	if (standing == STANDING_RETURNING && needed > STANDING_CROWDED)
		standing = STANDING_SHARE;
	if (standing < needed)
		return pressed;
	return admit(judge->packet, judge->index, standing, pressed);
}

INLINE __u32 second_chance(const struct judge *judge, __u32 connection)
{
	__u32 budget = judge->rule->meters & ESTABLISHED_METERS;

	if (connection == CONNECTION_REPLY)
		return REASON_REPLY;
	if (connection == CONNECTION_OPEN && budget &&
	    pay_each(judge->packet, judge->index, budget, STANDING_SHARE) == PAID)
		return REASON_ESTABLISHED;
	return REASON_WITHIN_LIMIT;
}

/* Returns the reason for the rule's verdict. */
INLINE __u32 limit(void *ctx, enum site site, struct judge *judge)
{
	rule_t *rule = judge->rule;
	__u32 pressure = PRESSURE_NONE, refuser = PAID;

	if (uses(USES_AUTO_BAN) && rule->ban_for && auto_banned_for(judge->packet, judge->index))
		return REASON_AUTO_BANNED;

	if ((site == SITE_NONE || uses(USES_SUBNET | USES_TOTAL)) &&
	    rule->meters & (SUBNET_METERS | TOTAL_METERS)) {
		judge->state = entry(&rule_states, rule->slot);
		if (judge->state)
			pressure = shared_pressure(judge);
	}

	if (pressure >> PRESSURE_SHIFT == STANDING_CALM) {
		refuser = site == SITE_NONE ? pay_each(judge->packet, judge->index,
						       limit_meters(rule), STANDING_STRANGER) :
					      pay(judge);
		if (refuser == PAID) {
			if (judge->state)
				learn(judge, true);
			return REASON_WITHIN_LIMIT;
		}
	}

	/* Once a shared bucket is past calm, second chances come first and cost it nothing, so that
	 * a download cannot use up what other sources need.
	 */
	__u32 connection = connection_of(ctx, site, judge->packet, judge->tally);
	__u32 spared = connection ? second_chance(judge, connection) : REASON_WITHIN_LIMIT;

	if (spared) {
		/* Such traffic holds the bucket at the edge of calm, which is no flood. */
		if (judge->state && pressure >> PRESSURE_SHIFT == STANDING_STRANGER &&
		    is_total(pressure & PRESSURE_METER))
			note_calm(&judge->state->flood, moment(judge->packet->now));
		return spared;
	}

	if (judge->state && refuser > METER_SOURCE_BYTES) {
		refuser = ration(judge, pressure, connection);
		if (refuser == PAID)
			return REASON_WITHIN_LIMIT;
	}
	return refuse(judge, refuser);
}

/* limit for weir's own rules, which give no second chances. */
GLOBAL __u32 limit_internal(const struct packet *packet, __u32 index)
{
	struct judge judge;

	return judge_with(&judge, packet, index) ? limit(NULL, SITE_NONE, &judge) : 0;
}
