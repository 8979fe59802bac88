/* The class of an address: whether it is allowed or denied, and which rules it can match.
 *
 * All of a policy's lists are cut into one sorted run of boundaries for each family. A filter
 * answers for most unlisted addresses in one memory read; an index narrows the search for the rest.
 */
#pragma once

#include "packet.h"

typedef const volatile struct list list_t;

/* An address as a number. IPv4 fills the top of high. */
struct search {
	__u64 high;
	__u64 low;
	struct span span;
	__u32 ipv6;
	__u32 class;
};

/* Looks at the middle of the span and keeps the half with the last boundary at or below. */
static long halve(__u32 step, struct search *search)
{
	__u32 half = search->span.count / 2, middle = search->span.first + half, class;
	bool below;

	if (search->ipv6) {
		struct boundary6 *boundary = entry(&boundaries6, middle);

		if (!boundary)
			return 1;
		below = boundary->start_high < search->high ||
			(boundary->start_high == search->high &&
			 boundary->start_low <= search->low);
		class = boundary->class;
	} else {
		struct boundary4 *boundary = entry(&boundaries4, middle);

		if (!boundary)
			return 1;
		below = boundary->start <= search->high >> 32;
		class = boundary->class;
	}
	if (below) {
		search->class = class;
		search->span.first = middle + 1;
		search->span.count -= half + 1;
	} else {
		search->span.count = half;
	}
	return !search->span.count;
}

GLOBAL __u32 search_list(__u64 high, __u64 low, __u32 ipv6, __u32 slot)
{
	struct span *span = entry(&list_index, slot);

	if (!span)
		return 0;
	struct search search = {.high = high, .low = low, .span = *span, .ipv6 = ipv6};

	bpf_loop(32, halve, &search, 0);
	return search.class;
}

INLINE __u32 class_in(list_t *list, const struct address *address, bool ipv6)
{
	__u64 high = bpf_be64_to_cpu(address->word[0]);
	__u64 hash = (high >> list->filter_prefix_shift) * list->filter_multiplier;
	__u64 *word = entry(&list_filter, list->filter_base + (hash >> list->filter_shift));
	__u64 bits = 1ULL << (hash >> 26 & 63) | 1ULL << (hash >> 32 & 63);

	if (likely(!word || (*word & bits) != bits))
		return list->default_class;

	__u64 slot =
		high < list->index_origin ? 0 : (high - list->index_origin) >> list->index_shift;

	if (slot > list->index_last)
		slot = list->index_last;
	return search_list(high, ipv6 ? bpf_be64_to_cpu(address->word[1]) : 0, ipv6,
			   list->index_base + slot);
}

INLINE __u32 class_of(list_t lists[2], const struct packet *packet, const struct address *address)
{
	if (likely(packet->family == FAMILY_IPV4))
		return class_in(&lists[0], address, false);
	return packet->family == FAMILY_MAC ? 0 : class_in(&lists[1], address, true);
}

INLINE __u32 source_class(const struct packet *packet)
{
	return uses(USES_SOURCE_LIST) ? class_of(settings.source_list, packet, &packet->source) : 0;
}
