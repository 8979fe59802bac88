/* Operations on a rule's buckets, one at a time and all together. */
#pragma once

#include "sources.h"

enum {
	MAX_ATTEMPTS = 16,
	SOURCE_METERS = 1 << METER_SOURCE_PACKETS | 1 << METER_SOURCE_BYTES,
	SUBNET_METERS = 1 << METER_SUBNET_PACKETS | 1 << METER_SUBNET_BYTES,
	TOTAL_METERS = 1 << METER_TOTAL_PACKETS | 1 << METER_TOTAL_BYTES,
	ESTABLISHED_METERS = 1 << METER_ESTABLISHED_PACKETS | 1 << METER_ESTABLISHED_BYTES,
	USUAL_METERS = 1 << METER_SOURCE_PACKETS | 1 << METER_TOTAL_PACKETS,
	/* In place of the meter that refused. */
	PAID = METERS,
	IN_RESERVE, /* nothing was charged at STANDING_CALM, but the rest of the burst may do */
};

/* A rule, and what goes with it, while it judges one packet. */
struct judge {
	struct packet *packet;
	rule_t *rule;
	struct tally *tally;
	struct rule_state *state; /* only if the rule has a shared bucket */
	__u32 index;
	__u32 extra; /* packets of credit to take along with this one */
	bool seen_lately;
	/* What the quick copy leaves to the careful one. */
	__u32 to_refund; /* meters, charged before another needed care */
	__u32 to_learn;	 /* an enum lesson */
};

INLINE bool judge_with(struct judge *judge, __u32 index)
{
	judge->index = index;
	judge->rule = rule_at(index);
	if (!judge->rule)
		return false;
	judge->tally = entry(&tallies, judge->rule->slot);
	return judge->tally;
}

INLINE bool is_total(__u32 kind)
{
	return kind / 2 == METER_TOTAL_PACKETS / 2;
}

INLINE __u64 attempt(struct judge *judge, __u32 kind, __u32 operation, __u64 depth, bool careful)
{
	struct request request = {
		.packet = judge->packet,
		.rule = judge->rule,
		.meter = meter_at(judge->rule, kind),
		.depth = depth,
		.index = judge->index,
		.kind = kind,
		.operation = operation,
		.extra = judge->extra,
	};

	if (!request.meter)
		return TRY_AGAIN;
	if (!is_total(kind))
		return attempt_keyed(&request, judge->tally, &judge->seen_lately, careful);
	return judge->state ? attempt_total(&request, judge->state, careful) : TRY_AGAIN;
}

GLOBAL __u64 attempt_carefully(struct packet *packet, __u32 index, __u32 kind, __u32 operation,
			       __u64 depth)
{
	struct judge judge = {packet};

	if (!packet || !judge_with(&judge, index))
		return TRY_AGAIN;
	if (is_total(kind))
		judge.state = entry(&rule_states, judge.rule->slot);
	return attempt(&judge, kind, operation, depth, true);
}

/* Returns what the bucket owes with the packet's cost added: above depth, that is a refusal. */
INLINE __u64 operate_carefully(struct packet *packet, __u32 index, __u32 kind, __u32 operation,
			       __u64 depth)
{
#pragma nounroll
	for (int i = 0; i < MAX_ATTEMPTS; i++) {
		__u64 answer = attempt_carefully(packet, index, kind, operation, depth);

		if (answer != TRY_AGAIN)
			return answer;
	}
	/* Each attempt found room, and lost to CPUs that keep finding the bucket full. */
	return 0;
}

INLINE __u64 operate(struct judge *judge, __u32 kind, __u32 operation, __u64 depth, bool careful)
{
	if (careful)
		return operate_carefully(judge->packet, judge->index, kind, operation, depth);
	return attempt(judge, kind, operation, depth, false);
}

INLINE __u64 depth_of(meter_t *meter, __u64 standing)
{
	return meter && below(&standing, STANDINGS) ? meter->depth[standing] : 0;
}

/* Returns PAID, IN_RESERVE, the meter if it refuses, or NEEDS_CARE. */
INLINE __u32 draw(struct judge *judge, __u32 kind, __u32 operation, __u32 standing, bool careful)
{
	meter_t *meter = meter_at(judge->rule, kind);
	__u64 depth = depth_of(meter, standing),
	      owed = operate(judge, kind, operation, depth, careful);

	if (!careful && unlikely(owed == TRY_AGAIN))
		return NEEDS_CARE;
	if (owed <= depth)
		return PAID;
	if (unlikely(standing == STANDING_CALM && owed <= depth_of(meter, STANDING_SHARE)))
		return IN_RESERVE;
	return kind;
}

/* Each CPU takes from a large total in batches, so that they do not fight over its cache line. */
INLINE __u32 draw_total(struct judge *judge, __u32 standing)
{
	__u64 batch = judge->rule->meter[METER_TOTAL_PACKETS].batch;
	__u64 credit = lesser(judge->tally->credit, batch), segments = judge->packet->segments;

	if (likely(credit >= segments)) {
		judge->tally->credit = credit - segments;
		return PAID;
	}
	judge->extra = batch - credit;
	if (draw(judge, METER_TOTAL_PACKETS, TAKE, standing, false) != PAID)
		return NEEDS_CARE;
	judge->extra = 0;
	judge->tally->credit = batch;
	return PAID;
}

/* Draws on each of the given meters in turn, until one does not pay. */
INLINE __u32 draw_each(struct judge *judge, __u32 meters, __u32 operation, __u32 standing,
		       bool careful)
{
#pragma nounroll
	for (__u32 kind = 0; kind < METER_SUBNET_SHARE && meters >> kind; kind++) {
		if (!(meters >> kind & 1))
			continue;
		__u32 refuser = draw(judge, kind, operation, standing, careful);

		if (refuser != PAID)
			return refuser;
		if (operation == TAKE)
			judge->to_refund |= 1 << kind;
	}
	return PAID;
}

GLOBAL int refund(struct packet *packet, __u32 index, __u32 meters)
{
#pragma nounroll
	for (__u32 kind = 0; kind < METER_SUBNET_SHARE; kind++)
		if (meters >> kind & 1)
			operate_carefully(packet, index, kind, REFUND, 0);
	return 0;
}

/* Charges all of the given meters or none. The caller has checked the shared ones, so a refund is
 * needed only after a lost race.
 */
INLINE __u32 pay_each(struct judge *judge, __u32 meters, __u32 standing, bool careful)
{
	__u32 unchecked = meters & (meters - 1) & ~(SUBNET_METERS | TOTAL_METERS), refuser = PAID;

	if (unchecked)
		refuser = draw(judge,
			       unchecked & SOURCE_METERS ? METER_SOURCE_BYTES :
							   METER_ESTABLISHED_BYTES,
			       CHECK, standing, careful);
	if (refuser == PAID)
		refuser = draw_each(judge, meters, TAKE, standing, careful);
	return refuser;
}

/* Returns the result of pay_each, above the meters to refund if it is not PAID. */
GLOBAL __u32 try_to_pay(struct packet *packet, __u32 index, __u32 meters, __u32 standing)
{
	struct judge judge = {packet, rule_at(index), .index = index};
	__u32 refuser = judge.rule ? pay_each(&judge, meters, standing, true) : PAID;

	return refuser == PAID ? PAID : refuser | judge.to_refund << 8;
}

INLINE __u32 pay_carefully(struct packet *packet, __u32 index, __u32 meters, __u32 standing)
{
	__u32 result = try_to_pay(packet, index, meters, standing);

	if (result >> 8)
		refund(packet, index, result >> 8);
	return result & 0xff;
}

/* Whether a rule has limits other than packets per source and in total, which need no loop. */
INLINE bool is_unusual(const struct judge *judge)
{
	return uses(judge->packet, USES_BYTES | USES_SUBNET) &&
	       judge->rule->meters & ~USUAL_METERS & (SOURCE_METERS | SUBNET_METERS | TOTAL_METERS);
}

/* Older verifiers cannot follow the quick copy's loops to the end. Their stack limit marks them. */
INLINE bool may_loop(bool careful)
{
	return careful || hook.deep_stack;
}

/* Charges the rule's limits. */
INLINE __u32 pay(struct judge *judge, __u32 standing, bool careful)
{
	__u32 meters = judge->rule->meters & (SOURCE_METERS | SUBNET_METERS | TOTAL_METERS);
	__u32 refuser = PAID;

	if (careful)
		return pay_carefully(judge->packet, judge->index, meters, standing);

	if (is_unusual(judge) && may_loop(false)) {
		refuser = pay_each(judge, meters, standing, false);
	} else {
		if (likely(meters & SOURCE_METERS))
			refuser = draw(judge, METER_SOURCE_PACKETS, TAKE, standing, false);
		if (refuser != PAID || !judge->state)
			return refuser;
		refuser = draw_total(judge, standing);
		judge->to_refund = meters & SOURCE_METERS;
	}
	if (likely(refuser == PAID))
		judge->to_refund = 0;
	return judge->to_refund ? NEEDS_CARE : refuser;
}
