/* The arithmetic of a token bucket.
 *
 * A bucket is one word: the time at which it will be full again, above five bits of flags. What it
 * owes is that time less now. Taking tokens adds their cost in one compare-and-swap.
 */
#pragma once

#include "packet.h"

enum {
	/* Equal to the low bit of the entry's tag once the word belongs to that tag. */
	WORD_PARITY = 1 << 1,
	/* Counts changes of rate, so that a debt is converted when its source is next seen. */
	WORD_GENERATION_SHIFT = 2,
	WORD_GENERATION = (GENERATIONS - 1) << WORD_GENERATION_SHIFT,
	WORD_FLAGS = (1 << WORD_SHIFT) - 1,
};

enum operation {
	CHECK, /* answer as TAKE would, and charge nothing */
	TAKE,
	REFUND,
	PEEK,  /* answer what the bucket owes, and write nothing */
	DEBIT, /* charge the request's depth, whatever the bucket owes */
};

/* An attempt answers what the bucket owes with the packet's cost added, or that it must be made
 * again with care. That is more than any depth, and nothing has been charged.
 */
#define TRY_AGAIN (-1ULL)

/* One operation on one bucket. */
struct request {
	const struct packet *packet;
	rule_t *rule;
	meter_t *meter;
	__u64 depth; /* refuse if the bucket would owe more */
	__u32 index; /* of the rule */
	__u32 kind;
	__u32 operation;
	__u32 extra; /* packets to charge beyond this one */
};

INLINE __u64 time_of(__u64 word)
{
	return word & ~(__u64)WORD_FLAGS;
}

INLINE __u64 debt_of(__u64 word, __u64 now)
{
	return excess(word >> WORD_SHIFT, now >> WORD_SHIFT) << WORD_SHIFT;
}

INLINE __u64 clock_of(const struct request *request)
{
	__u64 coarse = request->packet->now, precise = request->packet->precise_now;

	return uses(request->packet, USES_PRECISE_CLOCK) && request->meter->precise ? precise :
										      coarse;
}

INLINE __u64 generation_of(__u64 word)
{
	return (word & WORD_GENERATION) >> WORD_GENERATION_SHIFT;
}

INLINE __u64 generation_bits(meter_t *meter)
{
	return meter->generation << WORD_GENERATION_SHIFT;
}

/* Fractions of a nanosecond add up in *carry, so that no rate is rounded. A race on the carry
 * moves a bucket by less than a nanosecond, either way.
 */
INLINE __u64 cost_of(const struct request *request, __u32 *carry)
{
	meter_t *meter = request->meter;
	__u64 bytes = request->packet->bytes, segments = request->packet->segments + request->extra;
	bool per_byte = request->kind < METER_SUBNET_SHARE ? request->kind & 1 : meter->per_byte;
	__u64 units = per_byte ? bytes : segments, cost = meter->cost * units;

	if (uses(request->packet, USES_FRACTIONS)) {
		__u64 fractions = meter->fraction * units + *carry;

		*carry = fractions;
		cost += fractions >> FRACTION_BITS << WORD_SHIFT;
	}
	return cost;
}

/* Converts a word through each change of rate since it was written. Its debt in tokens at the time
 * of a change stays the same, up to one new burst, and is paid off at the new rate from then on.
 */
GLOBAL __u64 carry_over(__u64 word, __u32 index, __u32 generation, __u64 now)
{
	struct history *history = entry(&histories, index);

	/* One ahead: this program is being replaced, and its successor has been here already. */
	if (!history ||
	    (generation_of(word) == (generation + 1) % GENERATIONS && time_of(word) > now))
		return word;

#pragma nounroll
	for (int i = 1; i < GENERATIONS && generation_of(word) != generation; i++) {
		word = (word & ~(__u64)WORD_GENERATION) |
		       ((word + (1 << WORD_GENERATION_SHIFT)) & WORD_GENERATION);
		struct change *change = &history->to[generation_of(word)];

		if (!READ_ONCE(change->at))
			__sync_val_compare_and_swap(&change->at, 0, now);
		__u64 debt = debt_of(word, READ_ONCE(change->at));

		word -= debt;
		debt = lesser(debt, change->cap) >> (change->down & 63);
		word += time_of(debt * change->multiplier >> (change->right & 63));
	}
	return word;
}

INLINE bool is_current(const struct request *request, __u64 word)
{
	return (word & WORD_GENERATION) == generation_bits(request->meter);
}

/* Returns the word as the running policy reads it. */
INLINE __u64 current_word(const struct request *request, __u64 word, __u64 now)
{
	if (!is_current(request, word))
		word = carry_over(word, request->index * METERS + request->kind,
				  request->meter->generation, now);
	if (is_current(request, word) && word >= now + request->meter->impossible)
		word &= WORD_FLAGS;
	return word;
}

/* What an operation does to a debt. */
struct effect {
	__u64 answer;
	__u64 debt;
	bool changes;
};

INLINE struct effect effect_of(const struct request *request, __u64 debt, __u64 cost)
{
	switch (request->operation) {
	case TAKE:
		return (struct effect){debt + cost, debt + cost, debt + cost <= request->depth};
	case REFUND:
		return (struct effect){0, excess(debt, cost), debt};
	case DEBIT:
		debt = time_of(lesser(debt + request->depth, request->meter->impossible / 2));
		return (struct effect){debt, debt, true};
	case PEEK:
		return (struct effect){debt};
	default:
		return (struct effect){debt + cost};
	}
}

/* Replaces a word. If persistent, a charge that only lost to other charges is added to theirs
 * instead, so that no CPU starves however many contend.
 */
INLINE bool commit(const struct request *request, __u64 *word, __u64 old, __u64 new, __u64 cost,
		   bool persistent)
{
	__u64 found = __sync_val_compare_and_swap(word, old, new);

	if (likely(found == old))
		return true;
	if (!persistent || request->operation != TAKE || (old ^ new) & WORD_FLAGS)
		return false;

	/* The word must have the same flags, still be in debt, and have room for this charge. */
	__u64 least = clock_of(request) | (new &WORD_FLAGS), room = request->depth - cost;

	if ((found - least) & WORD_FLAGS || found - least > room)
		return false;
	found = __sync_fetch_and_add(word, cost);
	if (!((found - least) & WORD_FLAGS) && found - least <= room)
		return true;
	__sync_fetch_and_sub(word, cost);
	return false;
}

/* One attempt on a rule's total, which has a fixed place. */
INLINE __u64 attempt_total(const struct request *request, struct rule_state *state, bool careful)
{
	__u64 unit = request->kind & 1, now = clock_of(request);
	__u64 stored = READ_ONCE(state->total[unit]), word = stored;
	__u32 carry = state->carry[unit];

	if (careful)
		word = current_word(request, word, now);
	else if (unlikely(!is_current(request, word) || word >= now + request->meter->impossible))
		return TRY_AGAIN;

	__u64 cost = cost_of(request, &carry);
	struct effect effect = effect_of(request, debt_of(word, now), cost);

	if (effect.changes)
		word = (now + effect.debt) | (word & WORD_FLAGS);
	else if (word == stored)
		return effect.answer;
	if (!commit(request, &state->total[unit], stored, word, cost, careful && effect.changes))
		return TRY_AGAIN;
	if (uses(request->packet, USES_FRACTIONS) && effect.changes)
		state->carry[unit] = carry;
	return effect.answer;
}
