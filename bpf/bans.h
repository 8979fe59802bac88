/* An operator's bans, which drop everything, and automatic ones, which belong to one rule. */
#pragma once

#include "packet.h"

struct ban_search {
	struct address source;
	__u64 now;
	__u32 ipv6;
	__u32 found;
};

INLINE __u64 prefix_mask(__s64 length)
{
	if (length <= 0)
		return 0;
	return length >= 64 ? -1ULL : bpf_cpu_to_be64(-1ULL << (64 - length));
}

/* Whether a ban of the i-th prefix length in use holds the source. */
INLINE bool banned_at_length(const struct ban_search *search, __u64 i)
{
	__s64 length = (__s64)control.ban_length[search->ipv6 & 1][i] - 1;

	if (length < 0)
		return false;
	struct ban_key key = {
		.address.word[0] = search->source.word[0] & prefix_mask(length),
		.address.word[1] = search->source.word[1] & prefix_mask(length - 64),
		.family = search->ipv6,
		.length = length,
	};
	struct ban *ban = bpf_map_lookup_elem(&bans, &key);

	return ban && ban->until > search->now;
}

static long try_ban_length(__u32 step, struct ban_search *search)
{
	__u64 i = step;

	if (!below(&i, BAN_LENGTHS) || !banned_at_length(search, i))
		return 0;
	search->found = true;
	return 1;
}

GLOBAL int search_bans(const struct packet *packet)
{
	if (!packet || packet->family == FAMILY_MAC)
		return false;
	struct ban_search search = {packet->source, packet->now, is_ipv6(packet)};

	bpf_loop(control.ban_length_count[search.ipv6 & 1], try_ban_length, &search, 0);
	return search.found;
}

/* The filter has a bit for each IPv4 /24, which IPv6 /32s share by hash. */
INLINE bool may_be_banned(const struct packet *packet)
{
	if (likely(!READ_ONCE(control.bans)))
		return false;
	__u32 top = bpf_ntohl(packet->source.word[0]);
	__u32 bit = (packet->family == FAMILY_IPV4 ? top : top * BAN_FILTER_MULTIPLIER) >>
		    (32 - BAN_FILTER_BITS);
	__u64 *word = entry(&ban_filter, bit / 64);

	return word && *word >> (bit % 64) & 1;
}

/* Returns true, false or NEEDS_CARE. Without care, only the first length is tried. */
INLINE __u32 is_banned(const struct packet *packet, bool careful)
{
	if (careful)
		return search_bans(packet);
	struct ban_search search = {packet->source, packet->now, is_ipv6(packet)};

	if (banned_at_length(&search, 0))
		return true;
	return control.ban_length_count[search.ipv6 & 1] > 1 ? NEEDS_CARE : false;
}

INLINE struct bucket_key offender_key(const struct packet *packet, rule_t *rule)
{
	return key_of(packet, &rule->meter[METER_SOURCE_PACKETS], rule->id);
}

/* Returns how much longer the rule bans the packet's source. */
INLINE __u64 auto_banned_for(const struct packet *packet, rule_t *rule)
{
	struct rule_state *state = entry(&rule_states, rule->slot);

	if (!state || state->banned_until <= packet->now)
		return 0;
	struct bucket_key key = offender_key(packet, rule);
	struct offender *offender = bpf_map_lookup_elem(&offenders, &key);
	__u64 until = offender ? offender->banned_until : 0;

	return until > packet->now ? until - packet->now : 0;
}

/* Notes that the rule refused the source, and bans it if that has gone on for long enough. */
GLOBAL int strike(const struct packet *packet, __u32 index)
{
	rule_t *rule = rule_at(index);

	if (!packet || !rule || packet->family == FAMILY_MAC)
		return 0;
	__u64 now = packet->now;
	struct bucket_key key = offender_key(packet, rule);
	struct offender *offender = bpf_map_lookup_elem(&offenders, &key);
	struct tally *tally = entry(&tallies, rule->slot);
	struct rule_state *state = entry(&rule_states, rule->slot);

	if (!tally || !state)
		return 0;
	if (!offender) {
		struct offender first = {.streak_since = now, .refused_at = now};

		if (bpf_map_update_elem(&offenders, &key, &first, BPF_NOEXIST) &&
		    !bpf_map_lookup_elem(&offenders, &key))
			tally->errors++;
		return 0;
	}

	__u64 refused_at = offender->refused_at, banned_until = offender->banned_until;

	if (now <= refused_at)
		return 0;
	if (now - refused_at > rule->ban_pause || offender->streak_since < banned_until)
		offender->streak_since = now;
	offender->refused_at = now;
	if (now < offender->streak_since + rule->ban_after || banned_until > now)
		return 0;

	__u64 until = now + rule->ban_for;

	if (state->banned_until < until)
		state->banned_until = until;
	if (__sync_bool_compare_and_swap(&offender->banned_until, banned_until, until))
		tally->auto_bans++;
	return 0;
}
