/* The buckets of sources and subnets: a hash map, with a fixed table of cache lines in front.
 *
 * Every charge is one swap on a front entry. A light bucket, which owes little and has not been
 * refused, exists only there, so forged addresses never touch the hash map. A heavy one is also
 * written to the hash map under its exact key, and is read back from there if it loses its entry.
 */
#pragma once

#include "bucket.h"
#include "flood.h"

/* Fleet usage is sampled once in each 4 ms of tokens that a source takes. */
enum {
	USAGE_SHIFT = 22 + WORD_SHIFT
};

/* A shorter debt is mostly the coarse clock's doing, and no loss if it is forgotten: 17 ms. */
#define LASTING_DEBT (1ULL << (24 + WORD_SHIFT))

/* A bucket's place in the front table. */
struct place {
	struct front_line *line;
	__u32 tag; /* the low bit is left for the parity */
	__u64 way;
};

/* Returns the way if it holds the tag, or else 0. */
INLINE __u64 way_if_held(const struct place *place, int way)
{
	__u64 borrowed = (__u64)(place->line->tag[way] ^ place->tag) - 2;

	barrier_var(borrowed);
	return way == 1 ? borrowed >> 63 : borrowed >> 62 & way;
}

INLINE bool is_ghost(const struct place *place)
{
	return (place->line->ghost ^ place->tag) < 2;
}

/* The way that holds the tag if any does. */
INLINE __u64 likely_way(const struct place *place)
{
	__u64 way = way_if_held(place, 1) | way_if_held(place, 2) | way_if_held(place, 3);

	barrier_var(way);
	return way & (FRONT_WAYS - 1);
}

/* Entries give way in the order of this rank, which has the way in its low bits. */
INLINE __u64 rank_of(__u64 word, __u64 way)
{
	__u64 time = (word >> WORD_SHIFT) + ((word & WORD_HEAVY) << (GRACE_SHIFT - WORD_SHIFT));

	return time * FRONT_WAYS + way;
}

INLINE bool has_spilled(const struct front_line *line, __u64 now)
{
	return line->spilled_until >= moment(now);
}

/* A heavy bucket stays so until it has been full for the grace period. */
INLINE bool is_heavy(__u64 word, __u64 now)
{
	return word & WORD_HEAVY && word + (1ULL << GRACE_SHIFT) > now;
}

INLINE __u64 lowest_rank(const struct front_line *line)
{
	return lesser(lesser(rank_of(line->word[0], 0), rank_of(line->word[1], 1)),
		      lesser(rank_of(line->word[2], 2), rank_of(line->word[3], 3)));
}

/* Writes a heavy bucket through to the hash map. */
INLINE void store_bucket(const struct bucket_key *key, __u64 word, __u32 calm_at,
			 struct tally *tally)
{
	struct bucket *bucket = bpf_map_lookup_elem(&buckets, key);

	if (unlikely(!bucket)) {
		tally->promoted += !bpf_map_update_elem(&buckets, key,
							(const void *)&settings.empty, BPF_NOEXIST);
		bucket = bpf_map_lookup_elem(&buckets, key);
	}
	if (!bucket) {
		tally->errors++;
		return;
	}
	WRITE_ONCE(bucket->word, word);
	note_calm(&bucket->flood, calm_at);
}

/* If the map is full, it is of sources that were sampled sooner. */
INLINE void record_usage(const struct bucket_key *key, __u64 used)
{
	__u64 *total = bpf_map_lookup_elem(&usage, key);

	if (!total && !bpf_map_update_elem(&usage, key, (const void *)&settings.empty, BPF_NOEXIST))
		total = bpf_map_lookup_elem(&usage, key);
	if (total)
		__sync_fetch_and_add(total, used);
}

/* The tokens between two times, to the nearest whole sample. A source's first packet is left out.
 */
INLINE __u64 usage_sample(const struct request *request, __u64 from, __u64 cost, bool found)
{
	if (!uses(request->packet, USES_FLEET) ||
	    likely((from ^ (from + cost)) >> USAGE_SHIFT == 0) || !found ||
	    !request->meter->fleet || request->operation != TAKE ||
	    control.fleet_until <= request->packet->now)
		return 0;
	return cost > 1ULL << USAGE_SHIFT ? cost : 1ULL << USAGE_SHIFT;
}

/* The word of a bucket that has no front entry: full, unless it was spilled. */
INLINE __u64 absent_word(const struct request *request, const struct bucket_key *key,
			 const struct front_line *line, __u64 now)
{
	struct bucket *bucket = NULL;

	if (has_spilled(line, now))
		bucket = bpf_map_lookup_elem(&buckets, key);
	return bucket ? current_word(request, bucket->word, now) : generation_bits(request->meter);
}

/* Takes over the entry of the given rank, and returns its word in *stored.
 *
 * The tag changes first, to the parity that the word does not have. Until the word changes too,
 * any CPU that finds the tag knows that the word is the last owner's, and they race for the word.
 */
INLINE bool claim(const struct request *request, struct place *place, __u64 rank, __u64 *stored,
		  struct tally *tally)
{
	struct front_line *line = place->line;
	__u64 now = request->packet->now;

	barrier_var(rank);
	place->way = rank & (FRONT_WAYS - 1);
	__u32 old_tag = READ_ONCE(line->tag[place->way]);
	__u64 word = *stored = READ_ONCE(line->word[place->way]);

	if (unlikely(rank_of(word, place->way) != rank))
		return false;
	/* Another CPU may have entered this bucket since the search, in a way that ranks high. */
	barrier();
#pragma unroll
	for (int way = 0; way < FRONT_WAYS; way++)
		if (unlikely((line->tag[way] ^ place->tag) < 2))
			return false;
	if (unlikely(is_heavy(word, now))) {
		__u32 until = moment(word + (1ULL << GRACE_SHIFT));

		if (line->spilled_until < until)
			line->spilled_until = until;
		tally->spilled++;
	} else if (unlikely(word > now + LASTING_DEBT)) {
		/* Sources that take turns could push each other out for ever. So the line remembers
		 * one of them, at random, and that one is heavy as soon as it returns.
		 */
		__u32 chosen =
			(__s64)((++tally->forgotten * settings.multiplier[0] >> 62) - 1) >> 63;

		barrier_var(chosen);
		line->ghost ^= (line->ghost ^ old_tag) & chosen;
	}
	place->tag |= !(word & WORD_PARITY);
	return __sync_val_compare_and_swap(&line->tag[place->way], old_tag, place->tag) == old_tag;
}

/* Whether a bucket is heavy after a charge. One that has filled up again turns light, unless a
 * single packet is a large part of its burst.
 */
INLINE bool turns_heavy(meter_t *meter, __u64 word, __u64 now, __u64 debt, __u64 new_debt)
{
	if (likely(!(word & WORD_HEAVY)))
		return unlikely(new_debt > meter->light) && debt;
	return debt || (new_debt > meter->light && is_heavy(word, now));
}

/* A new source is counted by the first of its buckets. */
INLINE bool counts_sources(const struct request *request)
{
	return request->kind == METER_SOURCE_PACKETS ||
	       (request->kind == METER_SOURCE_BYTES && !has(request->rule, METER_SOURCE_PACKETS));
}

/* One attempt on the bucket of the packet's source or subnet. The quick copy sets *seen_lately if a
 * source's bucket will be full again in the same moment as before: so it leaves it unset for the
 * first packet of each moment, at least.
 */
INLINE __u64 attempt_keyed(const struct request *request, struct tally *tally, bool *seen_lately,
			   bool careful)
{
	meter_t *meter = request->meter;
	struct bucket_key key = key_of(request->packet, meter, meter->id);
	__u64 hash = hash_of(&key, meter->seed), now = clock_of(request);
	struct place place = {entry(&front, hash >> settings.front_shift), hash >> 10 & ~1};
	struct front_line *line = place.line;

	if (!line)
		return TRY_AGAIN;
	place.way = likely_way(&place);
	__u32 tag = READ_ONCE(line->tag[place.way]), carry = 0;
	bool found = (tag ^ place.tag) < 2;
	__u64 stored = 0, word = generation_bits(meter);

	if (found) {
		place.tag = tag;
		stored = READ_ONCE(line->word[place.way]);
		if (uses(request->packet, USES_FRACTIONS))
			carry = line->carry[place.way];
		__u64 differences = stored ^ (word | (tag & 1) << 1);

		word = stored;
		if (!careful && unlikely(differences & (WORD_GENERATION | WORD_PARITY)))
			return TRY_AGAIN;
		if (careful && READ_ONCE(line->tag[place.way]) != tag)
			return TRY_AGAIN;
		if (careful)
			word = differences & WORD_PARITY ? absent_word(request, &key, line, now) :
							   current_word(request, word, now);
	} else if (careful) {
		word = absent_word(request, &key, line, now);
	} else if (unlikely(has_spilled(line, now) || is_ghost(&place))) {
		return TRY_AGAIN;
	}

	__u64 debt = debt_of(word, now), cost = cost_of(request, &carry), used = 0;
	struct effect effect = effect_of(request, debt, cost);
	struct bucket *exact = NULL;
	bool heavy = true;

	if (request->operation <= TAKE && effect.answer > request->depth) {
		/* A refusal writes only the first time, to make the bucket heavy. */
		if (likely(word == stored && word & WORD_HEAVY && debt < meter->impossible) ||
		    !debt)
			return effect.answer;
		if (!careful)
			return TRY_AGAIN;
		effect.debt = debt;
	} else if (!effect.changes) {
		return effect.answer;
	} else {
		heavy = turns_heavy(meter, word, now, debt, effect.debt);
		if (careful && !found && is_ghost(&place)) {
			line->ghost = 0;
			heavy = true;
		}
		used = usage_sample(request, now + debt, cost, found);
		if (!careful && unlikely(used))
			return TRY_AGAIN;
		if (!careful && unlikely(heavy)) {
			struct bucket_key copy = key;

			if (!found || !may_call(request->packet, false) ||
			    request->kind / 2 == METER_SUBNET_PACKETS / 2 ||
			    !(exact = bpf_map_lookup_elem(&buckets, &copy)))
				return TRY_AGAIN;
		}
	}

	if (!found) {
		__u64 rank = lowest_rank(line);

		if (!effect.changes && rank > rank_of(word, 0))
			return effect.answer;
		if (!claim(request, &place, rank, &stored, tally))
			return TRY_AGAIN;
	}
	/* A subnet's flood dates from when its bucket turns heavy or was last full. */
	__u32 calm_at = word & WORD_HEAVY && debt ? 0 : moment(request->packet->now);
	bool new_source = !found && !(word & WORD_HEAVY);

	word = (now + effect.debt) | (word & WORD_GENERATION) | (place.tag & 1) << 1 | heavy;
	if (!commit(request, &line->word[place.way], stored, word, cost, careful && effect.changes))
		return TRY_AGAIN;

	if (uses(request->packet, USES_FRACTIONS) && effect.changes)
		line->carry[place.way] = carry;
	if (new_source && counts_sources(request))
		tally->new_sources++;
	if (!careful && request->kind == METER_SOURCE_PACKETS)
		*seen_lately = found && moment(stored) == moment(word);
	if (unlikely(exact))
		WRITE_ONCE(exact->word, word);
	if (careful && heavy)
		store_bucket(&key, word, calm_at, tally);
	if (careful && used)
		record_usage(&key, used);
	/* A constant lets the compiler skip the caller's comparison. */
	return !careful && request->operation == TAKE ? 0 : effect.answer;
}
