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

/* An attempt answers what the bucket owes with the packet's cost added, or one of these. */
#define ATTEMPT_LOST_RACE  (-1ULL)
#define ATTEMPT_NEEDS_CARE (-2ULL)

/* One operation on one bucket. */
struct request {
	const struct packet *packet;
	meter_t *meter;
	__u64 depth; /* refuse if the bucket would owe more */
	__u64 answer;
	__u32 slot;
	__u16 history; /* the meter's place in histories */
	__u8 kind;
	__u8 operation;
};

INLINE __u64 time_of(__u64 word)
{
	return word & ~(__u64)WORD_FLAGS;
}

INLINE __u64 debt_of(__u64 word, __u64 now)
{
	__u64 time = time_of(word);

	return time > now ? time - now : 0;
}

INLINE __u64 clock_of(const struct request *request)
{
	if (uses(USES_PRECISE_CLOCK) && request->meter->precise)
		return request->packet->precise_now;
	return request->packet->now;
}

INLINE __u64 generation_bits(meter_t *meter)
{
	return meter->generation << WORD_GENERATION_SHIFT;
}

/* Fractions of a nanosecond add up in *carry, so that no rate is rounded. A race on the carry
 * moves a bucket by less than a nanosecond, either way.
 */
INLINE __u64 cost_of(const struct request *request, __u16 *carry)
{
	meter_t *meter = request->meter;
	__u64 units = uses(USES_BYTES) && meter->per_byte ? request->packet->bytes :
							    request->packet->segments;
	__u64 cost = meter->cost * units;

	if (uses(USES_FRACTIONS)) {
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
	__u64 time = time_of(word), from = (word & WORD_GENERATION) >> WORD_GENERATION_SHIFT;
	__u32 behind = (generation - from) % GENERATIONS;

	/* One ahead: this program is being replaced, and its successor has been here already. */
	if (!history || (behind == GENERATIONS - 1 && time > now))
		return word;

	for (__u32 i = 1; i < GENERATIONS && i <= behind; i++) {
		struct change *change = &history->to[(from + i) % GENERATIONS];
		__u64 at = READ_ONCE(change->at)				    ?:
				   __sync_val_compare_and_swap(&change->at, 0, now) ?:
										      now;
		__u64 debt = lesser(time - lesser(time, at), change->cap);

		time = lesser(time, at) +
		       time_of((debt >> (change->down & 63)) * change->multiplier >>
			       (change->right & 63));
	}
	return time | generation << WORD_GENERATION_SHIFT | (word & (WORD_HEAVY | WORD_PARITY));
}

INLINE bool is_current(const struct request *request, __u64 word, __u64 now)
{
	return (word & WORD_GENERATION) == generation_bits(request->meter) &&
	       word < now + request->meter->impossible;
}

/* Returns the word as the running policy reads it. */
INLINE __u64 current_word(const struct request *request, __u64 word, __u64 now)
{
	if ((word & WORD_GENERATION) != generation_bits(request->meter))
		word = carry_over(word, request->history, request->meter->generation, now);
	if ((word & WORD_GENERATION) == generation_bits(request->meter) &&
	    word >= now + request->meter->impossible)
		word &= WORD_FLAGS;
	return word;
}

INLINE bool swap_word(__u64 *word, __u64 old, __u64 new)
{
	return __sync_val_compare_and_swap(word, old, new) == old;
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
		return (struct effect){0, debt - lesser(debt, cost), debt};
	case DEBIT:
		debt = time_of(lesser(debt + request->depth, request->meter->impossible / 2));
		return (struct effect){debt, debt, true};
	case PEEK:
		return (struct effect){debt};
	default:
		return (struct effect){debt + cost};
	}
}

/* One attempt on a rule's total, which has a fixed place. */
INLINE __u64 attempt_total(const struct request *request, struct rule_state *state, bool careful)
{
	__u64 unit = request->kind & 1, now = clock_of(request);
	__u64 stored = READ_ONCE(state->total[unit]), word = stored;
	__u16 carry = state->carry[unit];

	if (unlikely(!is_current(request, word, now))) {
		if (!careful)
			return ATTEMPT_NEEDS_CARE;
		word = current_word(request, word, now);
	}
	struct effect effect = effect_of(request, debt_of(word, now), cost_of(request, &carry));

	if (effect.changes)
		word = (now + effect.debt) | (word & WORD_FLAGS);
	if (word != stored && !swap_word(&state->total[unit], stored, word))
		return ATTEMPT_LOST_RACE;
	if (uses(USES_FRACTIONS) && effect.changes)
		state->carry[unit] = carry;
	return effect.answer;
}
