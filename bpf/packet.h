/* What the stages know about a packet, and how its source becomes a key. */
#pragma once

#include "maps.h"

enum packet_flag {
	PACKET_SYN = 1 << 0,
	PACKET_FRAGMENT = 1 << 1,
	PACKET_PORTS = 1 << 2,
	PACKET_PORTS_UNKNOWN = 1 << 3,
	PACKET_PROTOCOL_UNKNOWN = 1 << 4,
	PACKET_UNREADABLE = 1 << 5,
};

struct packet {
	struct address source;
	struct address destination;
	__u64 now;	   /* the coarse clock, as a word */
	__u64 precise_now; /* only if the rule needs it */
	__u64 bytes;
	__u16 segments; /* more than 1 if the kernel has merged packets */
	__u16 ip_length;
	__be16 source_port;
	__be16 port; /* for ICMP, the type and code; for FAMILY_MAC, the EtherType */
	__u8 family;
	__u8 protocol;
	__u8 flags;
	__u8 hop_limit;
	__u16 left_out;	     /* features that this copy of the path is compiled without */
	bool short_of_stack; /* this copy leaves all lookups to the careful one */
};

/* Where the program runs. Always a constant, so the compiler keeps one branch. */
enum site {
	SITE_XDP,
	SITE_TC,
	SITE_SIMULATION
};

struct context {
	void *ctx;
	enum site site;
	struct record *record; /* only in a simulation */
	bool short_of_stack;
};

/* Most stages are compiled twice. With careful false they avoid calls, keep the packet in registers
 * and handle the common cases; on any other they answer NEEDS_CARE, and the packet starts again in
 * a copy with careful true, which handles everything. A call can cost as much as the whole quick
 * copy.
 */
enum {
	NEEDS_CARE = 0xff
};

/* The verifier removes what a policy does not use, but only the compiler frees its registers. */
INLINE bool uses(const struct packet *packet, enum feature features)
{
	if (__builtin_constant_p(packet->left_out))
		features &= ~packet->left_out;
	return features && settings.features & features;
}

INLINE bool may_call(const struct packet *packet, bool careful)
{
	return careful || !packet->short_of_stack;
}

INLINE bool is_ipv6(const struct packet *packet)
{
	return packet->family == FAMILY_IPV6 || packet->family == FAMILY_LINK_LOCAL;
}

INLINE __u32 moment(__u64 now)
{
	return now >> MOMENT_SHIFT;
}

/* The key of the packet's source, cut to the prefix that the meter counts by. */
INLINE struct bucket_key key_of(const struct packet *packet, meter_t *meter, __u32 id)
{
	__u64 family = packet->family & (FAMILIES - 1);

	return (struct bucket_key){
		.address.word[0] = packet->source.word[0] & meter->mask[family].word[0],
		.address.word[1] = packet->source.word[1] & meter->mask[family].word[1],
		.id = id,
		.family = family,
	};
}

INLINE __u64 mix(__u64 value, __u64 multiplier)
{
	value *= multiplier;
	return value ^ value >> 32;
}

/* The high bits are the good ones. The secrets keep a forger from aiming at a line or a tag. */
INLINE __u64 hash_of(const struct bucket_key *key, __u64 seed)
{
	__u64 hash = mix(key->address.word[0] ^ seed, settings.multiplier[0]) + key->family;

	if (key->address.word[1])
		hash = mix(hash + mix(key->address.word[1], settings.multiplier[2]), seed | 1);
	return hash * settings.multiplier[1];
}

/* Hashes both addresses and one more value. */
INLINE __u64 hash_of_flow(const struct packet *packet, __u64 value)
{
	__u64 hash = mix(packet->source.word[0] + value * settings.multiplier[2],
			 settings.multiplier[0]);

	hash = mix(hash + packet->destination.word[0], settings.multiplier[1]);
	if (is_ipv6(packet)) {
		hash = mix(hash + packet->source.word[1], settings.multiplier[0]);
		hash = mix(hash + packet->destination.word[1], settings.multiplier[1]);
	}
	return hash * settings.multiplier[2];
}

/* BPF has no conditional move, and a mispredicted branch costs more than the rest of a packet. */
INLINE __u64 excess(__u64 a, __u64 b)
{
	__s64 difference = a - b, sign = difference >> 63;

	barrier_var(sign);
	return difference & ~sign;
}

INLINE __u64 lesser(__u64 a, __u64 b)
{
	__s64 difference = a - b, sign = difference >> 63;

	barrier_var(sign);
	return b + (difference & sign);
}
