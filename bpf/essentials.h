/* Traffic without which the host falls off its network. Each kind has a rule of weir's own. */
#pragma once

#include <linux/if_ether.h>
#include <linux/in.h>
#include <linux/in6.h>

#include "packet.h"

enum {
	NOT_ESSENTIAL = 0,
	ON_LINK_HOP_LIMIT = 255, /* no router has forwarded such a packet */
	PROTOCOL_VRRP = 112,
	ICMP_TOO_BIG = 3 << 8 | 4,
	ICMPV6_ECHO = 128,
	PORT_DHCP_SERVER = 67,
	PORT_DHCP_CLIENT = 68,
	PORT_DHCP6_CLIENT = 546,
	PORT_DHCP6_SERVER = 547,
	PORT_BFD = 3784,
	PORT_BFD_ECHO = 3785,
	PORT_BFD_MULTIHOP = 4784,
	PORT_BFD_LAG = 6784,
};

INLINE __u32 essential_frame(const struct packet *packet)
{
	/* 01:80:c2:00:00:0x is for spanning tree, 802.1X and their kin. */
	bool to_neighbour = (packet->destination.word[0] & 0xf0ffffffffff) == 0xc28001;

	switch (bpf_ntohs(packet->port)) {
	case ETH_P_ARP:
		return RULE_ARP;
	case ETH_P_SLOW:
		return RULE_LACP;
	case ETH_P_LLDP:
		return RULE_LLDP;
	case ETH_P_PAE:
	case ETH_P_PPP_DISC:
	case ETH_P_PPP_SES: /* its control protocols; IP has been unwrapped */
		return RULE_LINK_CONTROL;
	}
	return to_neighbour ? RULE_LINK_CONTROL : NOT_ESSENTIAL;
}

INLINE __u32 essential_icmpv6(const struct packet *packet)
{
	bool on_link = packet->family == FAMILY_LINK_LOCAL ||
		       !(packet->source.word[0] | packet->source.word[1]);

	switch (bpf_ntohs(packet->port) >> 8) {
	case 2:
		return RULE_TOO_BIG;
	case 130 ... 132:
	case 143:
		return on_link && packet->hop_limit == 1 ? RULE_MULTICAST : NOT_ESSENTIAL;
	case 133 ... 137:
		return packet->hop_limit == ON_LINK_HOP_LIMIT ? RULE_NEIGHBOUR_DISCOVERY :
								NOT_ESSENTIAL;
	}
	return NOT_ESSENTIAL;
}

INLINE __u32 essential_udp(const struct packet *packet)
{
	__u16 source_port = bpf_ntohs(packet->source_port);

	switch (bpf_ntohs(packet->port)) {
	case PORT_DHCP_SERVER ... PORT_DHCP_CLIENT:
		if (source_port != PORT_DHCP_SERVER && source_port != PORT_DHCP_CLIENT)
			return NOT_ESSENTIAL;
		return packet->family == FAMILY_IPV4 ? RULE_DHCP : NOT_ESSENTIAL;
	case PORT_DHCP6_CLIENT ... PORT_DHCP6_SERVER: /* some servers answer from any port */
		return is_ipv6(packet) ? RULE_DHCP : NOT_ESSENTIAL;
	case PORT_BFD:
	case PORT_BFD_LAG:
		return packet->hop_limit == ON_LINK_HOP_LIMIT ? RULE_BFD : NOT_ESSENTIAL;
	case PORT_BFD_ECHO:
	case PORT_BFD_MULTIHOP:
		return RULE_BFD;
	}
	return NOT_ESSENTIAL;
}

GLOBAL __u32 essential_rule(const struct packet *packet)
{
	if (!packet || packet->flags & (PACKET_FRAGMENT | PACKET_UNREADABLE))
		return NOT_ESSENTIAL;
	if (packet->family == FAMILY_MAC)
		return essential_frame(packet);

	switch (packet->protocol) {
	case IPPROTO_UDP:
		return essential_udp(packet);
	case IPPROTO_ICMPV6:
		return is_ipv6(packet) ? essential_icmpv6(packet) : NOT_ESSENTIAL;
	case IPPROTO_ICMP:
		return packet->port == bpf_htons(ICMP_TOO_BIG) ? RULE_TOO_BIG : NOT_ESSENTIAL;
	case IPPROTO_IGMP:
		return packet->hop_limit == 1 ? RULE_MULTICAST : NOT_ESSENTIAL;
	case IPPROTO_AH: /* VRRP with authentication goes to 224.0.0.18 */
		if (packet->destination.word[0] != bpf_htonl(0xe0000012))
			return NOT_ESSENTIAL;
		__attribute__((fallthrough));
	case PROTOCOL_VRRP:
		return packet->hop_limit == ON_LINK_HOP_LIMIT ? RULE_VRRP : NOT_ESSENTIAL;
	}
	return NOT_ESSENTIAL;
}

/* One bit for the low six bits of each essential port. */
#define PORT_BIT(port) (1ULL << ((port) & 63))
#define ESSENTIAL_PORT_BITS                                                                      \
	(PORT_BIT(PORT_DHCP_SERVER) | PORT_BIT(PORT_DHCP_CLIENT) | PORT_BIT(PORT_DHCP6_CLIENT) | \
	 PORT_BIT(PORT_DHCP6_SERVER) | PORT_BIT(PORT_BFD) | PORT_BIT(PORT_BFD_ECHO) |            \
	 PORT_BIT(PORT_BFD_MULTIHOP) | PORT_BIT(PORT_BFD_LAG))

INLINE bool is_essential_port(__u16 port)
{
	return unlikely(ESSENTIAL_PORT_BITS >> (port & 63) & 1) && port <= PORT_BFD_LAG &&
	       (port - PORT_DHCP_SERVER < 2U || port - PORT_DHCP6_CLIENT < 2U ||
		port - PORT_BFD < 2U || port == PORT_BFD_MULTIHOP || port == PORT_BFD_LAG);
}

/* Rules out nearly all TCP and UDP, and pings, without a call. */
INLINE bool may_be_essential(const struct packet *packet)
{
	__u16 port = bpf_ntohs(packet->port);

	if (packet->protocol == IPPROTO_UDP)
		return is_essential_port(port);
	if (packet->protocol == IPPROTO_ICMP)
		return port == ICMP_TOO_BIG;
	if (packet->protocol == IPPROTO_ICMPV6)
		return port >> 8 != ICMPV6_ECHO;
	return packet->protocol != IPPROTO_TCP;
}
