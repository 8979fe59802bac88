/* One rule's verdict on one packet: its buckets, who goes first in them, and second chances. */
#pragma once

#include "bans.h"
#include "connection.h"
#include "regulars.h"

/* A pressure is the least standing that the shared buckets now admit, above the meter that asks the
 * most. So the greater of two is the stricter.
 */
enum {
	PRESSURE_SHIFT = 4,
	PRESSURE_METER = (1 << PRESSURE_SHIFT) - 1,
	PRESSURE_CALM = PRESSURE_METER, /* and below */
};

/* Returns a pressure or NEEDS_CARE. */
INLINE __u32 pressure_of(struct judge *judge, __u32 kind, bool careful)
{
	meter_t *meter = meter_at(judge->rule, kind);
	__u32 standing = STANDING_CALM;

	if (!meter)
		return PRESSURE_CALM;
	__u64 owed = operate(judge, kind, CHECK, meter->depth[STANDING_STRANGER], careful);

#pragma unroll
	for (; standing < STANDINGS; standing++)
		if (owed <= meter->depth[standing])
			return standing << PRESSURE_SHIFT | kind;
	return !careful && owed == TRY_AGAIN ? NEEDS_CARE : standing << PRESSURE_SHIFT | kind;
}

INLINE bool totals_are_full(const struct judge *judge)
{
	__u64 now = judge->packet->now, precise = judge->packet->precise_now;

	if (uses(judge->packet, USES_PRECISE_CLOCK) && precise > now)
		now = precise;
	return time_of(judge->state->total[0]) <= now && time_of(judge->state->total[1]) <= now;
}

INLINE __u32 shared_pressure(struct judge *judge, bool careful)
{
	rule_t *rule = judge->rule;
	__u32 pressure = PRESSURE_CALM;

	if (likely(has(rule, METER_TOTAL_PACKETS)))
		pressure = pressure_of(judge, METER_TOTAL_PACKETS, careful);
	if (is_unusual(judge) && may_loop(careful)) {
#pragma nounroll
		for (__u32 kind = METER_SUBNET_PACKETS; kind <= METER_TOTAL_BYTES; kind++)
			if (kind != METER_TOTAL_PACKETS && has(rule, kind))
				pressure += excess(pressure_of(judge, kind, careful), pressure);
	}
	if (judge->state->flood.calm_at < moment(judge->packet->now) && totals_are_full(judge))
		note_calm(&judge->state->flood, moment(judge->packet->now));
	return pressure;
}

INLINE void note_subnet_refusal(const struct judge *judge, __u32 kind)
{
	meter_t *meter = &judge->rule->meter[METER_SUBNET_PACKETS + (kind & 1)];
	struct bucket_key key = key_of(judge->packet, meter, meter->id);
	struct bucket *bucket = bpf_map_lookup_elem(&buckets, &key);
	struct rule_state *state = judge->state;
	__u32 now = moment(judge->packet->now);

	if (bucket)
		note_refusal(&bucket->flood, now);
	if (state->subnet_refused_at < now) {
		if (state->subnet_refused_at + FLOOD_HOLD_MOMENTS <= now ||
		    !state->subnet_refused_at)
			state->subnet_flood_since = now;
		state->subnet_refused_at = now;
	}
}

/* Returns the reason, or NEEDS_CARE. */
INLINE __u32 refuse(const struct judge *judge, __u32 kind, bool careful)
{
	if (kind <= METER_SOURCE_BYTES) {
		if (uses(judge->packet, USES_AUTO_BAN) && judge->rule->ban_for) {
			if (!careful)
				return NEEDS_CARE;
			strike(judge->packet, judge->index);
		}
	} else if (judge->state && is_total(kind)) {
		note_refusal(&judge->state->flood, moment(judge->packet->now));
	} else if (judge->state && uses(judge->packet, USES_SUBNET)) {
		note_subnet_refusal(judge, kind);
	}
	return REASON_SOURCE_RATE + kind;
}

/* Returns the reason to spare a packet, REASON_WITHIN_LIMIT for none, or NEEDS_CARE. */
INLINE __u32 second_chance(struct judge *judge, __u32 connection, bool careful)
{
	__u32 budget = judge->rule->meters & ESTABLISHED_METERS, refuser = NEEDS_CARE;

	if (connection == CONNECTION_REPLY)
		return REASON_REPLY;
	if (connection == NEEDS_CARE)
		return NEEDS_CARE;
	if (connection != CONNECTION_OPEN || !budget)
		return REASON_WITHIN_LIMIT;
	if (careful)
		refuser = pay_carefully(judge->packet, judge->index, budget, STANDING_SHARE);
	else if (budget == 1 << METER_ESTABLISHED_PACKETS)
		refuser = draw(judge, METER_ESTABLISHED_PACKETS, TAKE, STANDING_SHARE, false);
	if (refuser == PAID)
		return REASON_ESTABLISHED;
	return !careful && refuser == NEEDS_CARE ? NEEDS_CARE : REASON_WITHIN_LIMIT;
}

/* Charges a newcomer that has come back to a bucket which regulars are using up. */
INLINE __u32 pay_from_share(struct judge *judge, __u32 pressed)
{
	__u32 share = is_total(pressed) ? METER_TOTAL_SHARE : METER_SUBNET_SHARE;

	if (draw(judge, share, TAKE, STANDING_SHARE, true) != PAID)
		return pressed;
	__u32 refuser = pay(judge, STANDING_SHARE, true);

	if (refuser != PAID)
		operate(judge, share, REFUND, 0, true);
	return refuser;
}

INLINE __u32 connection_for(const struct context *context, const struct judge *judge, bool careful)
{
	if (careful && judge->index < FIRST_RULE)
		return CONNECTION_NONE;
	return connection_of(context, judge->packet, judge->tally, careful);
}

/* Returns the reason for the rule's verdict, or NEEDS_CARE. */
INLINE __u32 limit(const struct context *context, struct judge *judge, bool careful)
{
	rule_t *rule = judge->rule;
	__u32 pressure = PRESSURE_CALM, standing = STANDING_CALM, connection, refuser, spared;

	if (uses(judge->packet, USES_AUTO_BAN) && rule->ban_for &&
	    auto_banned_for(judge->packet, rule))
		return REASON_AUTO_BANNED;

	if (is_unusual(judge) && !may_loop(careful))
		return NEEDS_CARE;
	if ((careful || uses(judge->packet, USES_SUBNET | USES_TOTAL)) &&
	    rule->meters & (SUBNET_METERS | TOTAL_METERS))
		judge->state = entry(&rule_states, rule->slot);
	if (judge->state)
		pressure = shared_pressure(judge, careful);

	if (judge->state && pressure > PRESSURE_CALM) {
		__u32 needed = pressure >> PRESSURE_SHIFT, pressed = pressure & PRESSURE_METER;

		/* Second chances come first here and cost the shared bucket nothing, so that a
		 * download cannot use up what others need. It holds the bucket at the edge of calm:
		 * no flood.
		 */
		if (!careful && pressure == NEEDS_CARE)
			return NEEDS_CARE;
		connection = connection_for(context, judge, careful);
		if (connection && !may_call(judge->packet, careful))
			return NEEDS_CARE;
		if (connection && (spared = second_chance(judge, connection, careful))) {
			if (needed == STANDING_STRANGER && is_total(pressed))
				note_calm(&judge->state->flood, moment(judge->packet->now));
			return spared;
		}

		/* The careful copy asks who this is, if the quick one then loses a race for the
		 * tokens. */
		if (connection == CONNECTION_OPEN)
			standing = STANDING_REGULAR;
		else if (!careful && needed == STANDING_STRANGER && !is_unusual(judge))
			standing = STANDING_STRANGER;
		else
			standing = standing_of(judge, true, careful);
		if (standing == STANDING_RETURNING && needed > STANDING_CROWDED)
			standing = careful ? STANDING_SHARE : NEEDS_CARE;
		if (!careful && standing == NEEDS_CARE)
			return NEEDS_CARE;
		if (standing < needed) {
			judge->tally->new_sources += standing == STANDING_STRANGER;
			return refuse(judge, pressed, careful);
		}
	}

	if (careful && standing == STANDING_SHARE)
		refuser = pay_from_share(judge, pressure & PRESSURE_METER);
	else
		refuser = pay(judge, standing, careful);
	if (!careful && refuser == NEEDS_CARE)
		return NEEDS_CARE;

	/* They also come before a source's last tokens, so that it can connect during its own
	 * upload. */
	if (refuser != PAID && pressure <= PRESSURE_CALM) {
		if ((connection = connection_for(context, judge, careful)) &&
		    (spared = second_chance(judge, connection, careful)))
			return spared;
		if (unlikely(refuser == IN_RESERVE)) {
			if (!careful)
				return NEEDS_CARE;
			refuser = pay(judge, STANDING_STRANGER, true);
		}
	}
	if (refuser != PAID)
		return refuse(judge, refuser, careful);
	if (judge->state && !judge->seen_lately && is_news(judge))
		judge->to_learn = pressure > PRESSURE_CALM ? LESSON : CALM_LESSON;
	return REASON_WITHIN_LIMIT;
}
