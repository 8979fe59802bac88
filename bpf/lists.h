/* The class of an address: whether it is allowed or denied, and which rules it can match.
 *
 * All of a policy's lists are cut into one sorted run of boundaries for each family. A filter
 * answers for most unlisted addresses in one memory read; an index narrows the search for the rest.
 */
#pragma once

#include "packet.h"

typedef const volatile struct list list_t;

enum {
	MAX_HALVINGS = 25
};

/* Sets above to all ones if the boundary lies above the address. IPv4 fills the top of high. */
INLINE bool read_boundary(__u32 index, __u64 high, __u64 low, bool ipv6, __u64 *above, __u32 *class)
{
	if (ipv6) {
		struct boundary6 *boundary = entry(&boundaries6, index);

		if (!boundary)
			return false;
		__u64 start = boundary->start_high, address = high;

		if (unlikely(start == high))
			start = boundary->start_low, address = low;
		/* The borrow of address - start. */
		*above = (__s64)((~address & start) | (~(address ^ start) & (address - start))) >>
			 63;
		*class = boundary->class;
	} else {
		struct boundary4 *boundary = entry(&boundaries4, index);

		if (!boundary)
			return false;
		*above = (__s64)((high >> 32) - boundary->start) >> 63;
		*class = boundary->class;
	}
	return true;
}

/* Returns the class of the last boundary at or below the address. The span's first one is. */
GLOBAL __u32 search_span(__u32 slot, __u64 high, __u64 low, __u32 ipv6)
{
	struct span *span = entry(&list_index, slot);

	if (!span)
		return 0;
	__u32 first = span->first, count = span->count, class = 0;
	__u64 above;

#pragma nounroll
	for (int i = 0; i < MAX_HALVINGS && count > 1; i++) {
		__u32 half = count / 2;

		if (!read_boundary(first + half, high, low, ipv6, &above, &class))
			break;
		barrier_var(above);
		first += half & ~above;
		count -= half;
	}
	read_boundary(first, high, low, ipv6, &above, &class);
	return class;
}

INLINE __u32 class_in(list_t *list, const struct address *address, bool ipv6)
{
	__u64 high = bpf_be64_to_cpu(address->word[0]);
	__u64 hash =
		((high >> list->filter_prefix_shift) ^ list->filter_seed) * list->filter_multiplier;
	__u64 *word = entry(&list_filter, list->filter_base + (hash >> list->filter_shift));
	__u64 bits = 1ULL << (hash >> 26 & 63) | 1ULL << (hash >> 32 & 63);

	if (likely(!word || (*word & bits) != bits))
		return list->default_class;

	__u64 slot =
		high < list->index_origin ? 0 : (high - list->index_origin) >> list->index_shift;

	if (slot > list->index_last)
		slot = list->index_last;
	return search_span(list->index_base + slot, high,
			   ipv6 ? bpf_be64_to_cpu(address->word[1]) : 0, ipv6);
}

INLINE __u32 class_of(list_t lists[2], const struct packet *packet, const struct address *address)
{
	if (likely(packet->family == FAMILY_IPV4))
		return class_in(&lists[0], address, false);
	return packet->family == FAMILY_MAC ? 0 : class_in(&lists[1], address, true);
}

INLINE __u32 source_class(const struct packet *packet)
{
	return uses(packet, USES_SOURCE_LIST) ?
		       class_of(settings.source_list, packet, &packet->source) :
		       0;
}
