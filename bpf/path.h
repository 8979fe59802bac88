/* The data path, from a parsed packet to its counted outcome. */
#pragma once

#include "essentials.h"
#include "limit.h"
#include "listen.h"
#include "match.h"

struct decision {
	__u32 rule;
	__u32 outcome;
};

INLINE bool is_drop(__u32 outcome)
{
	return outcome >= REASON_DENIED && outcome < REASONS;
}

INLINE struct decision count(const struct judge *judge, __u32 reason)
{
	__u64 outcome = reason < REASON_DENIED ? reason : reason + judge->rule->observed;

	barrier_var(outcome);
	if (outcome < OUTCOMES) {
		judge->tally->outcome[outcome].packets += judge->packet->segments;
		judge->tally->outcome[outcome].bytes += judge->packet->bytes;
	}
	return (struct decision){judge->index, outcome};
}

INLINE struct decision settle(const struct packet *packet, __u32 index, __u32 reason)
{
	struct judge judge;

	return judge_with(&judge, packet, index) ? count(&judge, reason) : (struct decision){};
}

INLINE struct decision decide(void *ctx, enum site site, const struct packet *packet)
{
	__u32 class = source_class(packet), index, reason;
	struct judge judge;

	if (class & CLASS_ALLOWED)
		return settle(packet, RULE_ALLOW, REASON_ALLOWED);
	if (unlikely(index = essential(packet)))
		return settle(packet, index, limit_internal(packet, index));
	if (class & CLASS_DENIED)
		return settle(packet, RULE_DENY, REASON_DENIED);
	if (unlikely(is_banned(packet)))
		return settle(packet, RULE_BAN, REASON_BANNED);
	if (unlikely(packet->flags & PACKET_UNREADABLE) &&
	    (reason = limit_internal(packet, RULE_UNREADABLE)))
		return settle(packet, RULE_UNREADABLE, reason);

	index = match(packet, class);
	if (index == RULE_UNMATCHED)
		return settle(packet, RULE_UNMATCHED, REASON_UNMATCHED);
	if (!judge_with(&judge, packet, index))
		return (struct decision){};
	return count(&judge, limit(ctx, site, &judge));
}

/* The coarse clock costs a tenth of the precise one. Only rules with a small burst need the latter.
 */
INLINE void read_clocks(struct packet *packet)
{
	packet->now = bpf_ktime_get_coarse_ns() << WORD_SHIFT;
	if (uses(USES_PRECISE_CLOCK))
		packet->precise_now = bpf_ktime_get_ns() << WORD_SHIFT;
}

/* Returns whether to drop a packet that has arrived on an interface. */
INLINE bool drops(void *ctx, enum site site, struct packet *packet)
{
	read_clocks(packet);
	struct decision decision = decide(ctx, site, packet);

	if (unlikely(READ_ONCE(control.listen_until) > packet->now)) {
		if (site == SITE_TC)
			listen_tc(ctx, packet, decision.rule, decision.outcome);
		else
			listen_xdp(ctx, packet, decision.rule, decision.outcome);
	}
	return is_drop(decision.outcome);
}
