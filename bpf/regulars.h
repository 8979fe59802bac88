/* Who a source is to a shared bucket: a regular, a newcomer back again, or a stranger. */
#pragma once

#include "meters.h"

enum acquaintance {
	UNSEEN,
	SEEN_ONCE,
	/* Whether the second time was outside a flood is known once the bucket is full again. */
	SEEN_TWICE,
	REGULAR,
	ACQUAINTANCE_MASK = 3,
};

/* In moments. */
enum {
	SEPARATE_VISIT = 4, /* half a second */
	REFRESH_AFTER = 64,
	IDLE_AFTER = 5 * FLOOD_HOLD_MOMENTS,
	FORGET_AFTER = 24 * 60 * FLOOD_HOLD_MOMENTS,
};

/* Idle regulars give way to keep this many entries of a line for sources seen once. */
enum {
	WAYS_FOR_LEARNING = 3
};

#define PACE_SLACK (1ULL << (27 + WORD_SHIFT)) /* 134 ms */

/* Strangers are written down no faster than lets each last until it can come back. Past that rate a
 * chance of an entry that lasts is worth more than an entry that is gone, and CPUs stop fighting
 * over the table's cache lines.
 */
INLINE bool may_write(const struct judge *judge, enum pace pace)
{
	__u64 now = judge->packet->now, until = READ_ONCE(control.pace[pace]);

	if (until > now + PACE_SLACK)
		return false;
	if (unlikely(++judge->tally->paced[pace] % PACE_BATCH == 0))
		WRITE_ONCE(control.pace[pace],
			   now + debt_of(until, now) + settings.pace_cost[pace]);
	return true;
}

INLINE __u64 identity_of(const struct packet *packet, rule_t *rule)
{
	struct bucket_key key = key_of(packet, &rule->meter[METER_SOURCE_PACKETS], 0);

	return hash_of(&key, rule->seed);
}

INLINE struct regular_line *regular_line_of(__u64 identity)
{
	return entry(&regulars, identity >> settings.regulars_shift);
}

INLINE __u32 regular_tag(__u64 identity)
{
	return identity >> 10 & ~ACQUAINTANCE_MASK;
}

INLINE __u64 regular_way(const struct regular_line *line, __u64 identity)
{
	__u32 tag = regular_tag(identity);

#pragma unroll
	for (__u64 way = 0; way < REGULAR_WAYS; way++)
		if (unlikely(line->mark[way] - tag <= ACQUAINTANCE_MASK))
			return way;
	return REGULAR_WAYS;
}

/* A word of the newcomers' table holds the 16-bit tags of the last four strangers that hashed to
 * it. With no judge, the caller has paced the write.
 */
INLINE bool has_come_back(const struct judge *judge, __u64 identity, bool leave_tag)
{
	const __u64 ones = 0x0001000100010001;
	__u64 *slot = entry(&newcomers, identity >> settings.newcomers_shift);

	if (!slot)
		return false;
	__u64 tag = (__u16)(identity >> 20) ?: 1, tags = READ_ONCE(*slot);
	__u64 differences = tags ^ tag * ones;
	bool back = (differences - ones) & ~differences & ones << 15;

	if (leave_tag && (back ? (__u16)differences : !judge || may_write(judge, PACE_NEWCOMERS)))
		WRITE_ONCE(*slot, tags << 16 | tag);
	return back;
}

/* What the floods of a rule and of a source's subnet say about a moment. */
enum calm {
	IN_FLOOD,
	NOT_YET_KNOWN,
	CALM
};

INLINE enum calm calm_of(const struct flood *flood, __u32 then, __u32 now)
{
	if (was_calm(flood, then))
		return CALM;
	return then < flood->previous_end || in_flood(flood, now) ? IN_FLOOD : NOT_YET_KNOWN;
}

GLOBAL __u32 calm_at_moment(const struct packet *packet, __u32 index, __u32 then)
{
	rule_t *rule = rule_at(index);
	struct rule_state *state = rule ? entry(&rule_states, rule->slot) : NULL;

	if (!packet || !rule || !state)
		return IN_FLOOD;
	__u32 now = moment(packet->now), calm = calm_of(&state->flood, then, now);

	for (int kind = METER_SUBNET_PACKETS; kind <= METER_SUBNET_BYTES; kind++) {
		if (!uses(packet, USES_SUBNET) || !has(rule, kind))
			continue;
		struct bucket_key key = key_of(packet, &rule->meter[kind], rule->meter[kind].id);
		struct bucket *bucket = bpf_map_lookup_elem(&buckets, &key);

		if (!bucket)
			continue;
		if (bucket->word < packet->now)
			note_calm(&bucket->flood, now);
		calm = lesser(calm, calm_of(&bucket->flood, then, now));
	}
	return calm;
}

/* Chooses the entry for a source seen for the first time, or REGULAR_WAYS for none. */
GLOBAL __u64 way_to_give(const struct regular_line *line, __u32 now, __u32 calm, __u64 identity)
{
	__u64 oldest = -1ULL >> 1, learning = 0, idlest = oldest;

	if (!line)
		return REGULAR_WAYS;
#pragma unroll
	for (__u64 way = 0; way < REGULAR_WAYS; way++) {
		__u64 known = line->mark[way] >> 1 & 1, rank = (__u64)line->seen[way] << 3 | way;

		barrier_var(known);
		learning += known ^ 1;
		oldest = lesser(oldest, rank | known << 40);
		idlest = lesser(idlest, rank | (known ^ 1) << 40);
	}
	bool has_idle = (idlest >> 3) + IDLE_AFTER < now;

	if (calm && has_idle && learning < WAYS_FOR_LEARNING)
		return idlest % REGULAR_WAYS;
	if (!learning)
		return REGULAR_WAYS;
	/* Clients that take turns would push each other out for ever. Unlike a scan's addresses
	 * they come back. One that does takes an idle regular's way, or else sits out every other
	 * turn.
	 */
	if (calm && (has_idle || (oldest >> 3) + IDLE_AFTER >= now) &&
	    has_come_back(NULL, identity, true)) {
		if (has_idle)
			return idlest % REGULAR_WAYS;
		if (mix(identity + now, settings.multiplier[0]) >> 63)
			return REGULAR_WAYS;
	}
	return oldest % REGULAR_WAYS;
}

/* What a packet that has passed may teach. Only a calm rule gives up an idle regular for it. */
enum lesson {
	NO_LESSON,
	LESSON,
	CALM_LESSON
};

/* Moves a source whose packet has passed one step toward being a regular. */
GLOBAL int get_acquainted(struct packet *packet, __u32 index, __u32 lesson)
{
	rule_t *rule = rule_at(index);

	if (!packet || !rule)
		return 0;
	__u64 identity = identity_of(packet, rule);
	struct regular_line *line = regular_line_of(identity);

	if (!line)
		return 0;
	__u64 way = regular_way(line, identity);
	__u32 now = moment(packet->now), next = SEEN_ONCE;

	if (below(&way, REGULAR_WAYS) && line->seen[way] + FORGET_AFTER > now) {
		__u32 known = line->mark[way] & ACQUAINTANCE_MASK;
		__u32 then =
			known == REGULAR ? CALM : calm_at_moment(packet, index, line->seen[way]);

		if (then == NOT_YET_KNOWN)
			return 0;
		if (then == CALM)
			next = known == SEEN_ONCE ? SEEN_TWICE : REGULAR;
	}
	if (next != REGULAR && calm_at_moment(packet, index, now) == IN_FLOOD)
		return 0;
	if (way >= REGULAR_WAYS)
		way = way_to_give(line, now, lesson == CALM_LESSON, identity);
	if (below(&way, REGULAR_WAYS)) {
		line->mark[way] = regular_tag(identity) | next;
		line->seen[way] = now;
	}
	return 0;
}

/* Whether a packet that has passed is news. Most are not. */
INLINE bool is_news(const struct judge *judge)
{
	__u64 identity = identity_of(judge->packet, judge->rule);
	struct regular_line *line = regular_line_of(identity);
	__u32 now = moment(judge->packet->now), known = UNSEEN;

	if (!line)
		return false;
	__u64 way = regular_way(line, identity);

	if (below(&way, REGULAR_WAYS)) {
		known = line->mark[way] & ACQUAINTANCE_MASK;
		if (likely(now <
			   line->seen[way] + (known == REGULAR ? REFRESH_AFTER : SEPARATE_VISIT)))
			return false;
		if (known == SEEN_TWICE && line->seen[way] > judge->state->flood.calm_at)
			known = SEEN_ONCE;
	}
	if (known == UNSEEN && !(judge->rule->meters & SOURCE_METERS))
		judge->tally->new_sources++;
	if (known >= SEEN_TWICE)
		return true;
	return !in_flood(&judge->state->flood, now) && (known || may_write(judge, PACE_REGULARS));
}

/* Returns true, false or NEEDS_CARE. */
INLINE __u32 is_regular(const struct judge *judge, __u64 identity, bool careful)
{
	struct regular_line *line = regular_line_of(identity);
	__u64 way = line ? regular_way(line, identity) : REGULAR_WAYS;

	if (!line || likely(way >= REGULAR_WAYS) || !below(&way, REGULAR_WAYS))
		return false;
	__u32 known = line->mark[way] & ACQUAINTANCE_MASK, seen = line->seen[way];

	if (known < SEEN_TWICE || seen + FORGET_AFTER <= moment(judge->packet->now))
		return false;
	if (known == REGULAR)
		return true;
	if (!was_calm(&judge->state->flood, seen))
		return false;
	if (!uses(judge->packet, USES_SUBNET))
		return true;
	return careful ? calm_at_moment(judge->packet, judge->index, seen) == CALM : NEEDS_CARE;
}

/* Returns an enum standing or NEEDS_CARE. */
INLINE __u32 standing_of(const struct judge *judge, bool leave_tag, bool careful)
{
	__u64 identity = identity_of(judge->packet, judge->rule);
	__u32 regular = is_regular(judge, identity, careful);

	if (regular)
		return regular == NEEDS_CARE ? NEEDS_CARE : STANDING_REGULAR;
	return has_come_back(judge, identity, leave_tag) ? STANDING_RETURNING : STANDING_STRANGER;
}
