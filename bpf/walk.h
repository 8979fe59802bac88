/* Walks a frame of any shape. Global functions copy each header out, which keeps the verifier's
 * work small. */
#pragma once

#include "fragments.h"
#include "headers.h"

enum {
	MAX_TAGS = 8, /* VLAN tags, and again MPLS labels */
	MAX_EXTENSIONS = 16,
	PPP_IPV4 = 0x21,
	PPP_IPV6 = 0x57,
};

INLINE bool is_vlan(__be16 type)
{
	return type == bpf_htons(ETH_P_8021Q) || type == bpf_htons(ETH_P_8021AD) ||
	       type == bpf_htons(ETH_P_QINQ1);
}

INLINE bool is_extension(__u8 protocol)
{
	return protocol == IPPROTO_HOPOPTS || protocol == IPPROTO_ROUTING ||
	       protocol == IPPROTO_FRAGMENT || protocol == IPPROTO_DSTOPTS;
}

INLINE bool has_ports(__u8 protocol)
{
	return protocol == IPPROTO_TCP || protocol == IPPROTO_UDP || protocol == IPPROTO_SCTP ||
	       protocol == IPPROTO_DCCP || protocol == IPPROTO_UDPLITE;
}

struct cursor {
	void *ctx;
	enum site site;
	__u32 offset;
};

INLINE bool peek(struct cursor *cursor, void *to, __u32 size)
{
	if (cursor->site == SITE_TC)
		return !bpf_skb_load_bytes(cursor->ctx, cursor->offset, to, size);
	return !bpf_xdp_load_bytes(cursor->ctx, cursor->offset, to, size);
}

INLINE __be16 peek_raw_ip(struct cursor *cursor)
{
	__u8 first;

	return peek(cursor, &first, 1) ? type_of_raw_ip(first) : 0;
}

/* The type of a frame cut short or nested too deep, so that reading it fails in one place. */
#define TYPE_UNREADABLE bpf_htons(0xffff)

/* Steps over the Ethernet header, VLAN tags, PPPoE and MPLS. Returns the type of what follows. */
INLINE __be16 walk_link(struct cursor *cursor, struct packet *packet)
{
	__be16 header[ETH_HLEN / 2], type;

	if (!peek(cursor, header, ETH_HLEN))
		return TYPE_UNREADABLE;
	packet->source.word[0] = header[3] | (__u64)header[4] << 16 | (__u64)header[5] << 32;
	packet->destination.word[0] = header[0] | (__u64)header[1] << 16 | (__u64)header[2] << 32;
	type = header[6];
	cursor->offset += ETH_HLEN;

	for (int tags = 0; is_vlan(type); tags++) {
		if (tags == MAX_TAGS || !peek(cursor, header, 4))
			return TYPE_UNREADABLE;
		type = header[1];
		cursor->offset += 4;
	}

	if (type == bpf_htons(ETH_P_PPP_SES)) {
		if (!peek(cursor, header, 8))
			return TYPE_UNREADABLE;
		cursor->offset += 8;
		if (header[3] == bpf_htons(PPP_IPV4))
			return bpf_htons(ETH_P_IP);
		if (header[3] == bpf_htons(PPP_IPV6))
			return bpf_htons(ETH_P_IPV6);
		if (!(header[3] & bpf_htons(0x0100)))
			return type;
		/* An odd first byte is a compressed protocol field, which Linux accepts. */
		cursor->offset--;
		return peek_raw_ip(cursor) ?: TYPE_UNREADABLE;
	}

	if (type != bpf_htons(ETH_P_MPLS_UC) && type != bpf_htons(ETH_P_MPLS_MC))
		return type;
	for (int labels = 0; labels < MAX_TAGS && peek(cursor, header, 4); labels++) {
		cursor->offset += 4;
		if (header[1] & bpf_htons(0x0100)) /* the bottom of the stack */
			return peek_raw_ip(cursor) ?: type;
	}
	return TYPE_UNREADABLE;
}

/* The walkers of IP headers return false if not even the source can be read. */
INLINE bool walk_ipv4(struct cursor *cursor, struct packet *packet, struct fragment *fragment)
{
	struct iphdr ip;

	if (!peek(cursor, &ip, sizeof(ip)))
		return false;
	read_ipv4(packet, &ip);
	if (ip.ihl < 5)
		packet->flags |= PACKET_UNREADABLE | PACKET_PORTS_UNKNOWN;
	cursor->offset += ip.ihl * 4;
	if (ip.frag_off & bpf_htons(IPV4_MORE_FRAGMENTS | IPV4_OFFSET))
		packet->flags |= PACKET_FRAGMENT;
	fragment->later = ip.frag_off & bpf_htons(IPV4_OFFSET);
	fragment->id = (__u32)ip.id << 8 | ip.protocol;
	return true;
}

INLINE bool walk_ipv6(struct cursor *cursor, struct packet *packet, struct fragment *fragment)
{
	union {
		struct ipv6hdr ip;
		struct {
			__u8 next;
			__u8 length;
			__be16 offset; /* this and id only in a fragment header */
			__u32 id;
		} extension;
	} __attribute__((aligned(8))) header;

	if (!peek(cursor, &header, sizeof(header.ip)))
		return false;
	read_ipv6(packet, &header.ip);
	cursor->offset += sizeof(header.ip);

	for (int i = 0; i < MAX_EXTENSIONS && is_extension(packet->protocol); i++) {
		if (!peek(cursor, &header, sizeof(header.extension)))
			break;
		bool is_fragment = packet->protocol == IPPROTO_FRAGMENT;

		packet->protocol = header.extension.next;
		cursor->offset += is_fragment ? 8 : header.extension.length * 8 + 8;
		if (!is_fragment ||
		    !(header.extension.offset & bpf_htons(IPV6_MORE_FRAGMENTS | IPV6_OFFSET)))
			continue;
		packet->flags |= PACKET_FRAGMENT;
		fragment->id = header.extension.id;
		fragment->later = header.extension.offset & bpf_htons(IPV6_OFFSET);
		if (fragment->later)
			break;
	}
	if (is_extension(packet->protocol)) {
		packet->flags |= PACKET_PROTOCOL_UNKNOWN | PACKET_PORTS_UNKNOWN;
		if (!fragment->later)
			packet->flags |= PACKET_UNREADABLE;
	}
	return true;
}

INLINE void walk_transport(struct cursor *cursor, struct packet *packet, __u32 ip_end)
{
	__u8 header[TCP_BYTES] __attribute__((aligned(2))) = {};
	bool tcp = packet->protocol == IPPROTO_TCP;

	if (!has_ports(packet->protocol) && !is_icmp(packet->protocol))
		return;
	/* A tiny first fragment must not be judged by its padding, which the sender chooses. */
	bool cut = packet->flags & PACKET_FRAGMENT &&
		   cursor->offset + (tcp ? TCP_BYTES : TRANSPORT_BYTES) > ip_end;

	if (cut ||
	    !(tcp ? peek(cursor, header, TCP_BYTES) : peek(cursor, header, TRANSPORT_BYTES))) {
		packet->flags |= PACKET_UNREADABLE;
		if (has_ports(packet->protocol))
			packet->flags |= PACKET_PORTS_UNKNOWN;
	} else if (is_icmp(packet->protocol)) {
		read_icmp(packet, header);
	} else {
		read_ports(packet, header);
		read_tcp_flags(packet, header);
	}
}

/* The walk is three global functions, so that the verifier adds their paths instead of multiplying
 * them. Each site needs its own three, because the context's type is part of the signature.
 */
INLINE __u64 link_stage(void *ctx, enum site site, struct packet *packet, bool raw_ip)
{
	struct cursor cursor = {ctx, site, 0};

	if (!packet)
		return 0;
	packet->source = packet->destination = (struct address){};
	packet->family = FAMILY_MAC;
	packet->flags = packet->protocol = 0;
	packet->port =
		raw_ip ? peek_raw_ip(&cursor) ?: TYPE_UNREADABLE : walk_link(&cursor, packet);
	return cursor.offset;
}

INLINE __u64 network_stage(void *ctx, enum site site, struct packet *packet,
			   struct fragment *fragment, __u32 offset)
{
	struct cursor cursor = {ctx, site, offset};

	if (!packet || !fragment)
		return 0;
	__be16 type = packet->port;

	if ((type == bpf_htons(ETH_P_IP) && walk_ipv4(&cursor, packet, fragment)) ||
	    (type == bpf_htons(ETH_P_IPV6) && walk_ipv6(&cursor, packet, fragment)))
		packet->port = 0;
	else if (type == bpf_htons(ETH_P_IP) || type == bpf_htons(ETH_P_IPV6) ||
		 type == TYPE_UNREADABLE)
		packet->flags |= PACKET_UNREADABLE;
	return cursor.offset;
}

INLINE void finish_walk(struct cursor *cursor, struct packet *packet, struct fragment *fragment,
			__u32 ip_start)
{
	if (packet->family == FAMILY_MAC || packet->flags & PACKET_UNREADABLE)
		return;
	if (fragment->later) {
		if (has_ports(packet->protocol))
			packet->flags |= PACKET_PORTS_UNKNOWN;
		recall_first_fragment(packet, fragment);
		return;
	}
	walk_transport(cursor, packet, ip_start + packet->ip_length);
	if (packet->flags & PACKET_FRAGMENT && packet->flags & PACKET_PORTS)
		remember_first_fragment(packet, fragment);
}

#define DEFINE_WALK(name, context, site)                                                   \
	GLOBAL __u64 name##_link(context *ctx, struct packet *packet, __u32 raw_ip)        \
	{                                                                                  \
		return link_stage(ctx, site, packet, raw_ip);                              \
	}                                                                                  \
	GLOBAL PLAIN_LAYOUT __u64 name##_network(context *ctx, struct packet *packet,      \
						 struct fragment *fragment, __u32 offset)  \
	{                                                                                  \
		return network_stage(ctx, site, packet, fragment, offset);                 \
	}                                                                                  \
	GLOBAL int name(context *ctx, struct packet *packet, __u32 raw_ip)                 \
	{                                                                                  \
		struct fragment fragment = {};                                             \
		__u32 ip_start = name##_link(ctx, packet, raw_ip);                         \
		struct cursor cursor = {ctx, site,                                         \
					name##_network(ctx, packet, &fragment, ip_start)}; \
		if (packet)                                                                \
			finish_walk(&cursor, packet, &fragment, ip_start);                 \
		return 0;                                                                  \
	}

DEFINE_WALK(walk_xdp, struct xdp_md, SITE_XDP)
DEFINE_WALK(walk_tc, struct __sk_buff, SITE_TC)
