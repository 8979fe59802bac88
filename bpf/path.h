/* The data path, from a frame to its counted outcome. */
#pragma once

#include "clock.h"
#include "essentials.h"
#include "limit.h"
#include "listen.h"
#include "match.h"
#include "parse.h"

MAP(scratch, PERCPU_ARRAY, __u32, struct packet, 1, 0);

INLINE bool is_drop(__u32 outcome)
{
	return outcome - REASON_DENIED < REASONS - REASON_DENIED;
}

INLINE bool context_with(struct context *context, void *ctx, enum site site, __u32 record)
{
	asm volatile("" ::"r"(record)); /* or callers leave a pointer in the unused register */
	*context = (struct context){ctx, site};
	return site != SITE_SIMULATION || (context->record = entry(&records, record));
}

INLINE bool read_clock(const struct context *context, struct packet *packet, bool careful)
{
	if (context->site != SITE_SIMULATION)
		return coarse_clock(&packet->now, careful);
	packet->now = packet->precise_now = context->record->time << WORD_SHIFT;
	return true;
}

INLINE void read_precise_clock(const struct context *context, const struct judge *judge)
{
	if (uses(judge->packet, USES_PRECISE_CLOCK) && judge->rule->precise &&
	    context->site != SITE_SIMULATION)
		judge->packet->precise_now = precise_clock();
}

INLINE __u32 count(const struct judge *judge, __u32 reason)
{
	__u64 outcome = reason < REASON_DENIED ? reason : reason + judge->rule->observed;

	if (!below(&outcome, OUTCOMES))
		return REASON_WITHIN_LIMIT;
	judge->tally->outcome[outcome].packets += judge->packet->segments;
	judge->tally->outcome[outcome].bytes += judge->packet->bytes;
	return outcome;
}

/* What the quick copy of the path hands to the careful one. It is just the outcome, and so less
 * than OUTCOMES, if nothing is left to do.
 */
union handover {
	struct {
		__u8 outcome; /* or NEEDS_CARE */
		__u8 to_learn;
		__u16 to_refund;
		__u16 rule;
		__u16 sample; /* an enum sample, and so never 0 when the careful copy gets it */
	};
	__u32 work_left; /* the first three together */
	__u64 bits;
};

/* Packed at each exit of the path, so that one register reaches the end instead of four. */
INLINE union handover hand_over(const struct judge *judge, __u32 outcome)
{
	union handover handover = {{outcome, judge->to_learn, judge->to_refund, judge->index}};

	barrier_var(handover.bits);
	return handover;
}

/* Counts a packet whose fate needs no rule's buckets. */
INLINE union handover settle(struct judge *judge, enum internal_rule rule, __u32 reason)
{
	return hand_over(judge,
			 judge_with(judge, rule) ? count(judge, reason) : REASON_WITHIN_LIMIT);
}

/* The quick copy sees no host essentials. */
INLINE union handover decide(const struct context *context, struct judge *judge, bool careful)
{
	struct packet *packet = judge->packet;
	__u32 class = source_class(packet), rule = NOT_ESSENTIAL, answer;

	if (unlikely(class & CLASS_ALLOWED))
		return settle(judge, RULE_ALLOW, REASON_ALLOWED);
	if (careful && may_be_essential(packet))
		rule = essential_rule(packet);
	if (rule == NOT_ESSENTIAL) {
		if (unlikely(class & CLASS_DENIED))
			return settle(judge, RULE_DENY, REASON_DENIED);
		if (unlikely(may_be_banned(packet)) && (answer = is_banned(packet, careful)))
			return !careful && answer == NEEDS_CARE ?
				       hand_over(judge, NEEDS_CARE) :
				       settle(judge, RULE_BAN, REASON_BANNED);
		if (careful && packet->flags & PACKET_UNREADABLE &&
		    (answer = pay_carefully(packet, RULE_UNREADABLE, USUAL_METERS,
					    STANDING_SHARE)) != PAID)
			return settle(judge, RULE_UNREADABLE, REASON_SOURCE_RATE + answer);
		rule = match(packet, class);
		if (unlikely(rule == RULE_UNMATCHED))
			return settle(judge, RULE_UNMATCHED, REASON_UNMATCHED);
	}
	if (!judge_with(judge, rule))
		return hand_over(judge, REASON_WITHIN_LIMIT);
	read_precise_clock(context, judge);
	answer = limit(context, judge, careful);
	if (!careful && unlikely(answer == NEEDS_CARE))
		return hand_over(judge, NEEDS_CARE);
	return hand_over(judge, count(judge, answer));
}

INLINE bool anyone_listens(const struct packet *packet)
{
	return unlikely(READ_ONCE(control.listen_until) > packet->now);
}

INLINE __u64 begin(const struct context *context, struct view view, __be16 type, enum tier tier)
{
	struct packet packet = {.left_out = ~tier, .short_of_stack = context->short_of_stack};
	struct judge judge = {&packet};

	view.type = type;
	if (unlikely(!parse(context, &view, &packet, false) || may_be_essential(&packet) ||
		     !read_clock(context, &packet, false)))
		return NEEDS_CARE;
	__u32 flags = packet.flags;

	barrier_var(flags); /* or the compiler keeps each bit in a register of its own */
	packet.flags = flags & (PACKET_PORTS | PACKET_SYN);
	union handover handover = decide(context, &judge, false);

	if (context->site == SITE_SIMULATION)
		context->record->rule = handover.rule;
	if (likely(handover.work_left < OUTCOMES && !anyone_listens(&packet)))
		return handover.work_left;
	handover.sample = NOT_DRAWN;
	if (handover.work_left < OUTCOMES && context->site != SITE_SIMULATION) {
		handover.sample = draw_sample(packet.now);
		if (handover.sample == LEFT_OUT && control.capture_until <= packet.now)
			return handover.work_left;
	}
	return handover.bits;
}

INLINE __u32 finish(const struct context *context, __u64 bits)
{
	union handover handover = {.bits = bits};
	struct packet *packet =
		entry(&scratch, 0); /* off the stack, of which the calls below need all */
	struct judge judge = {packet, .index = handover.rule, .to_learn = handover.to_learn};
	__u32 outcome = handover.outcome;

	if (!packet)
		return REASON_WITHIN_LIMIT;
	*packet = (struct packet){};
	struct view view = view_of(context);

	parse(context, &view, packet, true);
	read_clock(context, packet, true);
	if (handover.to_refund) {
		if (context->site != SITE_SIMULATION && uses(packet, USES_PRECISE_CLOCK))
			packet->precise_now = precise_clock();
		refund(packet, handover.rule, handover.to_refund);
	}
	if (outcome == NEEDS_CARE)
		outcome = decide(context, &judge, true).outcome;
	if (context->site == SITE_SIMULATION)
		context->record->rule = judge.index;
	if (judge.to_learn)
		get_acquainted(packet, judge.index, judge.to_learn);

	if (context->site == SITE_TC && anyone_listens(packet))
		listen_tc(context->ctx, packet, judge.index, outcome, handover.sample);
	if (context->site == SITE_XDP && anyone_listens(packet))
		listen_xdp(context->ctx, packet, judge.index, outcome, handover.sample);
	return outcome;
}

/* Each family has a copy of its own, in which the other costs nothing. */
INLINE __u64 begin_family(const struct context *context, enum tier tier)
{
	struct view view = view_of(context);

	if (likely(view.type == bpf_htons(ETH_P_IP)))
		return begin(context, view, bpf_htons(ETH_P_IP), tier);
	if (view.type == bpf_htons(ETH_P_IPV6))
		return begin(context, view, bpf_htons(ETH_P_IPV6), tier);
	return NEEDS_CARE;
}

/* Many kernels allow 512 bytes of stack for a whole chain of calls. So the quick copy is a call,
 * whose frame is gone before the careful one starts. Linux 6.1 verifies even a function that is
 * never called.
 */
#define DEFINE_BEGIN(name, type, site, which)                                            \
	GLOBAL __u64 name##_##which(type *ctx, __u32 index)                              \
	{                                                                                \
		struct context context;                                                  \
		if (settings.tier != which || !context_with(&context, ctx, site, index)) \
			return NEEDS_CARE;                                               \
		context.short_of_stack = which == ANYTHING;                              \
		return begin_family(&context, which);                                    \
	}

/* Defines a site's quick copy, and a function that turns its handover into an outcome. */
#define DEFINE_JUDGE(name, type, site)                                                            \
	DEFINE_BEGIN(name, type, site, ONE_RULE)                                                  \
	DEFINE_BEGIN(name, type, site, COMMON)                                                    \
	DEFINE_BEGIN(name, type, site, ANYTHING)                                                  \
	INLINE __u64 name##_begin(type *ctx, __u32 index)                                         \
	{                                                                                         \
		if (settings.tier == ONE_RULE)                                                    \
			return name##_ONE_RULE(ctx, index);                                       \
		return settings.tier == COMMON ? name##_COMMON(ctx, index) :                      \
						 name##_ANYTHING(ctx, index);                     \
	}                                                                                         \
	GLOBAL __u32 name##_finish(type *ctx, __u32 index, __u64 handover)                        \
	{                                                                                         \
		struct context context;                                                           \
		return context_with(&context, ctx, site, index) ? finish(&context, handover) : 0; \
	}                                                                                         \
	INLINE __u32 name(type *ctx, __u32 index, __u64 handover)                                 \
	{                                                                                         \
		return likely(handover < OUTCOMES) ? handover :                                   \
						     name##_finish(ctx, index, handover);         \
	}
