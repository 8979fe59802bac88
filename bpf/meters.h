/* Operations on a rule's buckets, one at a time and all together. */
#pragma once

#include "sources.h"

enum {
	/* A lost race means that another CPU got on, so this many in a row does not happen. */
	MAX_ATTEMPTS = 1 << 16,
	SOURCE_METERS = 1 << METER_SOURCE_PACKETS | 1 << METER_SOURCE_BYTES,
	SUBNET_METERS = 1 << METER_SUBNET_PACKETS | 1 << METER_SUBNET_BYTES,
	TOTAL_METERS = 1 << METER_TOTAL_PACKETS | 1 << METER_TOTAL_BYTES,
	ESTABLISHED_METERS = 1 << METER_ESTABLISHED_PACKETS | 1 << METER_ESTABLISHED_BYTES,
	PAID = METERS, /* in place of the meter that refused */
};

INLINE bool is_total(__u32 kind)
{
	return TOTAL_METERS >> kind & 1;
}

INLINE struct request request_for(const struct packet *packet, rule_t *rule, __u32 index,
				  meter_t *meter, __u32 kind, __u32 operation, __u64 depth)
{
	return (struct request){
		.packet = packet,
		.meter = meter,
		.depth = depth,
		.answer = ATTEMPT_LOST_RACE,
		.slot = rule->slot,
		.history = index * METERS + kind,
		.kind = kind,
		.operation = operation,
	};
}

static long attempt_with_care(__u32 attempt, struct request *request)
{
	if (is_total(request->kind)) {
		struct rule_state *state = entry(&rule_states, request->slot);

		if (state)
			request->answer = attempt_total(request, state, true);
	} else {
		struct tally *tally = entry(&tallies, request->slot);

		if (tally)
			request->answer = attempt_keyed(request, tally, true);
	}
	return request->answer != ATTEMPT_LOST_RACE;
}

/* Returns what the bucket owes with the packet's cost added: above depth, that is a refusal. */
GLOBAL __u64 operate(const struct packet *packet, __u32 index, __u32 kind, __u32 operation,
		     __u64 depth)
{
	rule_t *rule = rule_at(index);
	meter_t *meter = meter_at(rule, kind);

	if (!packet || !rule || !meter)
		return 0;
	struct request request = request_for(packet, rule, index, meter, kind, operation, depth);

	bpf_loop(MAX_ATTEMPTS, attempt_with_care, &request, 0);
	return request.answer;
}

/* A rule, and what goes with it, while it judges one packet. */
struct judge {
	const struct packet *packet;
	rule_t *rule;
	struct tally *tally;
	struct rule_state *state; /* only if the rule has a shared bucket */
	__u32 index;
};

/* operate, with the common cases inline. kind and operation must be constants. */
INLINE __u64 operate_quickly(const struct judge *judge, __u32 kind, __u32 operation, __u64 depth)
{
	struct request request = request_for(judge->packet, judge->rule, judge->index,
					     &judge->rule->meter[kind], kind, operation, depth);
	__u64 answer = is_total(kind) ? attempt_total(&request, judge->state, false) :
					attempt_keyed(&request, judge->tally, false);

	if (likely(answer < ATTEMPT_NEEDS_CARE))
		return answer;
	return operate(judge->packet, judge->index, kind, operation, depth);
}

INLINE __u64 depth_of(meter_t *meter, __u64 standing)
{
	barrier_var(standing);
	return standing < STANDINGS ? meter->depth[standing] : 0;
}

/* Applies an operation to each of the given meters in turn, and returns the first that refuses. */
GLOBAL __u32 operate_each(const struct packet *packet, __u32 index, __u32 meters, __u32 operation,
			  __u32 standing)
{
	rule_t *rule = rule_at(index);

	for (__u32 kind = 0; rule && kind < METER_SUBNET_SHARE && meters >> kind; kind++) {
		__u64 depth = depth_of(&rule->meter[kind], standing);

		if (meters >> kind & 1 && operate(packet, index, kind, operation, depth) > depth)
			return kind;
	}
	return PAID;
}

/* Charges all of the given meters or none. The caller has checked the shared ones, so a refund is
 * needed only after a lost race.
 */
GLOBAL __u32 pay_each(const struct packet *packet, __u32 index, __u32 meters, __u32 standing)
{
	__u32 after_first = meters & (meters - 1) & ~(SUBNET_METERS | TOTAL_METERS);
	__u32 refuser =
		after_first ? operate_each(packet, index, after_first, CHECK, standing) : PAID;

	if (refuser != PAID)
		return refuser;
	refuser = operate_each(packet, index, meters, TAKE, standing);
	if (refuser < PAID && meters & ((1 << refuser) - 1))
		operate_each(packet, index, meters & ((1 << refuser) - 1), REFUND, standing);
	return refuser;
}

INLINE __u32 limit_meters(rule_t *rule)
{
	return rule->meters & (SOURCE_METERS | SUBNET_METERS | TOTAL_METERS);
}

/* pay_each for a stranger, inline for the usual rules: packets per source, with or without a total.
 */
INLINE __u32 pay(const struct judge *judge)
{
	rule_t *rule = judge->rule;
	__u32 meters = limit_meters(rule);

	if (unlikely((meters & ~(1 << METER_TOTAL_PACKETS)) != 1 << METER_SOURCE_PACKETS))
		return pay_each(judge->packet, judge->index, meters, STANDING_STRANGER);

	__u64 depth = rule->meter[METER_SOURCE_PACKETS].depth[STANDING_STRANGER];

	if (operate_quickly(judge, METER_SOURCE_PACKETS, TAKE, depth) > depth)
		return METER_SOURCE_PACKETS;
	if (!judge->state)
		return PAID;
	depth = rule->meter[METER_TOTAL_PACKETS].depth[STANDING_STRANGER];
	if (likely(operate_quickly(judge, METER_TOTAL_PACKETS, TAKE, depth) <= depth))
		return PAID;
	operate(judge->packet, judge->index, METER_SOURCE_PACKETS, REFUND, 0);
	return METER_TOTAL_PACKETS;
}
