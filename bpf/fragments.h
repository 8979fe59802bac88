/* Later fragments carry no ports, so they borrow those of their first fragment. */
#pragma once

#include "packet.h"

struct fragment {
	__u32 id;
	__u32 later;
};

/* One word, so that no CPU sees half an entry: tag, SYN, protocol, source port, port. */
enum {
	FRAGMENT_TAG_SHIFT = 41,
	FRAGMENT_INDEX_SHIFT = 64 - 14
};

INLINE __u64 *fragment_entry(const struct packet *packet, const struct fragment *fragment,
			     __u64 *tag)
{
	__u64 hash = hash_of_flow(packet, fragment->id);

	*tag = (hash << 14) >> FRAGMENT_TAG_SHIFT | 1;
	return entry(&fragments, hash >> FRAGMENT_INDEX_SHIFT);
}

INLINE void remember_first_fragment(const struct packet *packet, const struct fragment *fragment)
{
	__u64 tag, *slot = fragment_entry(packet, fragment, &tag);

	if (slot)
		WRITE_ONCE(*slot, tag << FRAGMENT_TAG_SHIFT |
					  (__u64)(packet->flags & PACKET_SYN) << 40 |
					  (__u64)packet->protocol << 32 |
					  (__u64)packet->source_port << 16 | packet->port);
}

INLINE void recall_first_fragment(struct packet *packet, const struct fragment *fragment)
{
	__u64 tag, *slot = fragment_entry(packet, fragment, &tag);
	__u64 first = slot ? READ_ONCE(*slot) : 0;

	if (first >> FRAGMENT_TAG_SHIFT != tag)
		return;
	packet->flags = PACKET_FRAGMENT | PACKET_PORTS | (first >> 40 & PACKET_SYN);
	packet->protocol = first >> 32;
	packet->source_port = first >> 16;
	packet->port = first;
}
