/* Finds the first matching rule in constant time.
 *
 * Each field of the packet selects the set of rules that accept its value. The lowest rule in all
 * the sets is the match.
 */
#pragma once

#include "lists.h"

#define DE_BRUIJN 0x03f79d71b4cb0a89ULL

INLINE void intersect(const struct packet *packet, struct rule_set *candidates, __u32 index)
{
	struct rule_set *set = entry(&rule_sets, index);

	if (!set)
		return;
	candidates->word[0] &= set->word[0];
	if (!uses(packet, USES_MANY_RULES))
		return;
	for (int i = 1; i < RULE_SET_WORDS; i++)
		candidates->word[i] &= set->word[i];
}

INLINE __u32 port_value(const struct packet *packet, __be16 port)
{
	if (likely(packet->flags & PACKET_PORTS))
		return bpf_ntohs(port);
	return packet->flags & PACKET_PORTS_UNKNOWN ? UNKNOWN_VALUE : NO_VALUE;
}

INLINE __u32 protocol_value(const struct packet *packet)
{
	if (unlikely(packet->family == FAMILY_MAC))
		return NO_PROTOCOL;
	if (unlikely(packet->flags & PACKET_PROTOCOL_UNKNOWN))
		return UNKNOWN_PROTOCOL;
	return packet->protocol | (packet->flags & (PACKET_SYN | PACKET_FRAGMENT)) << 8;
}

INLINE __u32 lowest_rule(__u64 word, int position)
{
	return FIRST_RULE + settings.lowest_bit[position][(word & -word) * DE_BRUIJN >> 58];
}

INLINE __u32 match(const struct packet *packet, __u32 class)
{
	struct rule_set candidates = {{-1, -1, -1, -1}};

	if (!uses(packet, USES_MATCH))
		return FIRST_RULE;

	intersect(packet, &candidates, PROTOCOL_SETS + protocol_value(packet));
	if (uses(packet, USES_PORT))
		intersect(packet, &candidates, PORT_SETS + port_value(packet, packet->port));
	if (uses(packet, USES_SOURCE_PORT))
		intersect(packet, &candidates,
			  SOURCE_PORT_SETS + port_value(packet, packet->source_port));
	if (uses(packet, USES_LENGTH))
		intersect(packet, &candidates, LENGTH_SETS + packet->ip_length);
	if (uses(packet, USES_FROM))
		intersect(packet, &candidates, class);
	if (uses(packet, USES_TO))
		intersect(packet, &candidates,
			  class_of(settings.destination_list, packet, &packet->destination));

	if (likely(candidates.word[0]))
		return lowest_rule(candidates.word[0], 0);
	for (int i = 1; i < RULE_SET_WORDS && uses(packet, USES_MANY_RULES); i++)
		if (candidates.word[i])
			return lowest_rule(candidates.word[i], i);
	return RULE_UNMATCHED;
}
