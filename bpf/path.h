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

/* A rule, and the reason if that is settled without its buckets. */
struct choice {
	__u32 rule;
	__u32 reason;
};

INLINE struct choice choose(struct packet *packet, bool careful)
{
	__u32 class = source_class(packet), found;

	if (class & CLASS_ALLOWED)
		return (struct choice){RULE_ALLOW, REASON_ALLOWED};
	if (unlikely(may_be_essential(packet))) {
		if (!careful)
			return (struct choice){.reason = NEEDS_CARE};
		if ((found = essential_rule(packet)))
			return (struct choice){found};
	}
	if (class & CLASS_DENIED)
		return (struct choice){RULE_DENY, REASON_DENIED};
	if (unlikely(may_be_banned(packet)) && (found = is_banned(packet, careful)))
		return (struct choice){RULE_BAN,
				       !careful && found == NEEDS_CARE ? found : REASON_BANNED};
	if (careful && packet->flags & PACKET_UNREADABLE &&
	    (found = pay_carefully(packet, RULE_UNREADABLE, USUAL_METERS, STANDING_SHARE)) != PAID)
		return (struct choice){RULE_UNREADABLE, REASON_SOURCE_RATE + found};

	found = match(packet, class);
	return (struct choice){found, found == RULE_UNMATCHED ? REASON_UNMATCHED : 0};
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

/* Returns the packet's outcome, or NEEDS_CARE. */
INLINE __u32 decide(const struct context *context, struct judge *judge, bool careful)
{
	struct choice choice = choose(judge->packet, careful);

	if (!careful && choice.reason == NEEDS_CARE)
		return NEEDS_CARE;
	if (!judge_with(judge, choice.rule))
		return REASON_WITHIN_LIMIT;
	if (context->site == SITE_SIMULATION)
		context->record->rule = choice.rule;
	if (likely(!choice.reason)) {
		read_precise_clock(context, judge);
		choice.reason = limit(context, judge, careful);
	}
	return !careful && choice.reason == NEEDS_CARE ? NEEDS_CARE : count(judge, choice.reason);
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
		__u16 unfinished;
	};
	__u64 bits;
};

INLINE bool anyone_listens(const struct packet *packet)
{
	return unlikely(READ_ONCE(control.listen_until) > packet->now);
}

/* The quick copy is compiled for three kinds of policy, by what they may use. */
enum {
	ONE_RULE = USES_CONNTRACK | USES_FRACTIONS | USES_FLEET,
	COMMON = ONE_RULE | USES_MATCH | USES_PORT | USES_SOURCE_LIST | USES_FROM | USES_TOTAL,
	ANYTHING = 0xffff,
};

INLINE bool uses_only(__u32 features)
{
	return !(settings.features & ~features);
}

INLINE __u64 begin(const struct context *context, __u32 features)
{
	struct packet packet = {.left_out = ~features};
	struct judge judge = {&packet};

	if (!parse(context, &packet, false) || !read_clock(context, &packet, false))
		return NEEDS_CARE;
	__u32 outcome = decide(context, &judge, false);

	if (likely(outcome != NEEDS_CARE && !judge.to_learn && !anyone_listens(&packet)))
		return outcome;
	return (union handover){{outcome, judge.to_learn, judge.to_refund, judge.index, true}}.bits;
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
	parse(context, packet, true);
	read_clock(context, packet, true);
	if (handover.to_refund) {
		if (context->site != SITE_SIMULATION && uses(packet, USES_PRECISE_CLOCK))
			packet->precise_now = precise_clock();
		refund(packet, handover.rule, handover.to_refund);
	}
	if (outcome == NEEDS_CARE)
		outcome = decide(context, &judge, true);
	if (judge.to_learn)
		get_acquainted(packet, judge.index, judge.to_learn);

	if (context->site == SITE_TC && anyone_listens(packet))
		listen_tc(context->ctx, packet, judge.index, outcome);
	if (context->site == SITE_XDP && anyone_listens(packet))
		listen_xdp(context->ctx, packet, judge.index, outcome);
	return outcome;
}

INLINE __u64 begin_any(const struct context *context)
{
	if (uses_only(ONE_RULE))
		return begin(context, ONE_RULE);
	return uses_only(COMMON) ? begin(context, COMMON) : begin(context, ANYTHING);
}

/* Defines a function that returns a packet's outcome. Many kernels allow 512 bytes of stack for a
 * whole chain of calls. There the quick copy is a call too, so that its frame is gone before the
 * careful one starts.
 */
#define DEFINE_JUDGE(name, type, site)                                                            \
	GLOBAL __u64 name##_begin(type *ctx, __u32 index)                                         \
	{                                                                                         \
		struct context context;                                                           \
		if ((site == SITE_XDP && hook.deep_stack) ||                                      \
		    !context_with(&context, ctx, site, index))                                    \
			return NEEDS_CARE;                                                        \
		return begin_any(&context);                                                       \
	}                                                                                         \
	GLOBAL __u32 name##_finish(type *ctx, __u32 index, __u64 handover)                        \
	{                                                                                         \
		struct context context;                                                           \
		return context_with(&context, ctx, site, index) ? finish(&context, handover) : 0; \
	}                                                                                         \
	INLINE __u32 name(type *ctx, __u32 index)                                                 \
	{                                                                                         \
		__u64 handover = site == SITE_XDP && likely(hook.deep_stack) ?                    \
					 begin_any(&(struct context){ctx, site}) :                \
					 name##_begin(ctx, index);                                \
		return likely(handover < OUTCOMES) ? handover :                                   \
						     name##_finish(ctx, index, handover);         \
	}
