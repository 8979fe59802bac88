/* What top and capture see. Both hold a lease, so they cost nothing once their command has gone. */
#pragma once

#include "packet.h"

enum {
	CAPTURE_BURST = 64,
	HEADER_BYTES = 128
};

/* Counts a packet for its source or its subnet. An address enters the map on its second packet, so
 * forged ones do not push the heavy ones out.
 */
GLOBAL int count_talker(const struct packet *packet, __u32 index, __u32 subnet, __u32 refused,
			__u32 shift)
{
	rule_t *rule = rule_at(index);
	meter_t *meter = meter_at(rule, subnet ? METER_SUBNET_PACKETS : METER_SOURCE_PACKETS);

	if (!packet || !rule || !meter)
		return 0;
	struct bucket_key source = key_of(packet, meter, 0);
	struct talker_key key = {source.address, rule->slot, source.family, subnet};
	struct talker *talker = bpf_map_lookup_elem(&talkers, &key);
	struct count count = {(__u64)packet->segments << (shift & 31),
			      (__u64)packet->bytes << (shift & 31)};

	if (talker) {
		__sync_fetch_and_add(&talker->offered.packets, count.packets);
		__sync_fetch_and_add(&talker->offered.bytes, count.bytes);
		if (refused) {
			__sync_fetch_and_add(&talker->refused.packets, count.packets);
			__sync_fetch_and_add(&talker->refused.bytes, count.bytes);
		}
		return 0;
	}

	/* If a source shared a place with its own subnet, each would always erase the other. */
	__u64 hash = hash_of(&source, rule->seed);
	__u64 *tag = entry(&talker_tags, hash >> 49 << 1 | !!subnet);

	if (tag && *tag == hash) {
		struct talker fresh = {.since = packet->now, .offered = count};

		if (refused)
			fresh.refused = count;
		/* A failure loses one packet of one estimate; the next packet tries again. */
		bpf_map_update_elem(&talkers, &key, &fresh, BPF_NOEXIST);
	} else if (tag) {
		*tag = hash;
	}
	return 0;
}

INLINE bool wanted_for_capture(const struct packet *packet, __u32 slot, bool refused)
{
	return (refused || control.capture_passed) &&
	       (control.capture_slot == RULE_SLOTS || control.capture_slot == slot) &&
	       control.capture_families >> (packet->family & 3) & 1 &&
	       (packet->source.word[0] & control.capture_mask.word[0]) ==
		       control.capture_address.word[0] &&
	       (packet->source.word[1] & control.capture_mask.word[1]) ==
		       control.capture_address.word[1];
}

INLINE void copy_out(void *ctx, enum site site, const struct packet *packet, __u32 slot,
		     __u32 outcome, __u64 room, struct capture_cpu *cpu)
{
	struct captured *sample =
		bpf_ringbuf_reserve(&captures, __builtin_offsetof(struct captured, data) + room, 0);

	if (!sample) {
		cpu->lost++;
		return;
	}
	__u64 last = lesser(lesser(packet->bytes, control.capture_bytes), room) - 1, kept = 0;

	if (below(&last, room) &&
	    !(site == SITE_TC ? bpf_skb_load_bytes(ctx, 0, sample->data, last + 1) :
				bpf_xdp_load_bytes(ctx, 0, sample->data, last + 1)))
		kept = last + 1;
	sample->time = bpf_ktime_get_ns();
	sample->length = packet->bytes;
	sample->kept = kept;
	sample->ifindex = site == SITE_TC ? ((struct __sk_buff *)ctx)->ifindex :
					    ((struct xdp_md *)ctx)->ingress_ifindex;
	sample->slot = slot;
	sample->outcome = outcome;
	sample->raw_ip = hook.raw_ip;
	bpf_ringbuf_submit(sample, 0);
}

/* Whether a packet is in top's sample. It is drawn once, by whichever copy of the path ends first.
 */
enum sample {
	NOT_DRAWN = 1,
	SAMPLED,
	LEFT_OUT
};

INLINE enum sample draw_sample(__u64 now)
{
	if (control.watch_until <= now)
		return LEFT_OUT;
	return bpf_get_prandom_u32() & ((1U << (control.watch_shift & 31)) - 1) ? LEFT_OUT :
										  SAMPLED;
}

INLINE int listen(void *ctx, enum site site, const struct packet *packet, __u32 index,
		  __u32 outcome, __u32 sample)
{
	rule_t *rule = rule_at(index);
	bool refused = outcome >= REASON_DENIED;

	if (!packet || !rule)
		return 0;
	__u32 shift = control.watch_shift & 31;

	if ((sample == NOT_DRAWN ? draw_sample(packet->now) : sample) == SAMPLED) {
		count_talker(packet, index, false, refused, shift);
		count_talker(packet, index, true, refused, shift);
	}
	if (control.capture_until <= packet->now ||
	    !wanted_for_capture(packet, rule->slot, refused))
		return 0;

	/* The ring takes a shared lock even when full, so each CPU paces itself first. */
	struct capture_cpu *cpu = entry(&capture_cpus, 0);

	if (!cpu)
		return 0;
	__u64 cost = control.capture_cost,
	      word = (cpu->word > packet->now ? cpu->word : packet->now);

	if (word > packet->now + (1ULL << (26 + WORD_SHIFT)) + CAPTURE_BURST * cost) {
		cpu->lost++;
		return 0;
	}
	cpu->word = word + cost;
	if (packet->bytes <= HEADER_BYTES || control.capture_bytes <= HEADER_BYTES)
		copy_out(ctx, site, packet, rule->slot, outcome, HEADER_BYTES, cpu);
	else
		copy_out(ctx, site, packet, rule->slot, outcome, CAPTURE_BYTES, cpu);
	return 0;
}

GLOBAL int listen_xdp(struct xdp_md *ctx, const struct packet *packet, __u32 index, __u32 outcome,
		      __u32 sample)
{
	return listen(ctx, SITE_XDP, packet, index, outcome, sample);
}

GLOBAL int listen_tc(struct __sk_buff *ctx, const struct packet *packet, __u32 index, __u32 outcome,
		     __u32 sample)
{
	return listen(ctx, SITE_TC, packet, index, outcome, sample);
}
