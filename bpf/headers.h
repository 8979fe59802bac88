/* Reads single headers into a struct packet, wherever they were found. */
#pragma once

#include <linux/if_ether.h>
#include <linux/in.h>
#include <linux/ip.h>
#include <linux/ipv6.h>

#include "packet.h"

enum {
	TRANSPORT_BYTES = 4, /* the ports, or ICMP's type and code */
	TCP_BYTES = 14,	     /* up to the flags */
	TCP_SYN = 0x02,
	TCP_ACK = 0x10,
	IPV4_MORE_FRAGMENTS = 0x2000,
	IPV4_OFFSET = 0x1fff,
	IPV6_MORE_FRAGMENTS = 0x0001,
	IPV6_OFFSET = 0xfff8,
};

INLINE __be16 type_of_raw_ip(__u8 first_byte)
{
	if (first_byte >> 4 == 4)
		return bpf_htons(ETH_P_IP);
	return first_byte >> 4 == 6 ? bpf_htons(ETH_P_IPV6) : 0;
}

INLINE void read_ipv4(struct packet *packet, const struct iphdr *ip)
{
	packet->source = (struct address){{ip->saddr}};
	packet->destination.word[0] = ip->daddr;
	packet->family = FAMILY_IPV4;
	packet->protocol = ip->protocol;
	packet->hop_limit = ip->ttl;
	packet->ip_length = bpf_ntohs(ip->tot_len);
}

INLINE void read_ipv6(struct packet *packet, const struct ipv6hdr *ip)
{
	const struct address *addresses = (const void *)&ip->saddr;
	__u32 length = bpf_ntohs(ip->payload_len) + sizeof(*ip);

	packet->source = addresses[0];
	packet->destination = addresses[1];
	packet->family = FAMILY_IPV6;
	if (unlikely((packet->source.word[0] & bpf_htons(0xffc0)) == bpf_htons(0xfe80)))
		packet->family = FAMILY_LINK_LOCAL;
	packet->protocol = ip->nexthdr;
	packet->hop_limit = ip->hop_limit;
	packet->ip_length = length > 0xffff ? 0xffff : length;
}

INLINE void read_ports(struct packet *packet, const __u8 *header)
{
	packet->source_port = *(const __be16 *)header;
	packet->port = *(const __be16 *)(header + 2);
	packet->flags |= PACKET_PORTS;
}

INLINE void read_tcp_flags(struct packet *packet, const __u8 *header)
{
	if ((header[TCP_BYTES - 1] & (TCP_SYN | TCP_ACK)) == TCP_SYN)
		packet->flags |= PACKET_SYN;
}

INLINE void read_icmp(struct packet *packet, const __u8 *header)
{
	packet->port = *(const __be16 *)header;
}

INLINE bool is_icmp(__u8 protocol)
{
	return protocol == IPPROTO_ICMP || protocol == IPPROTO_ICMPV6;
}
