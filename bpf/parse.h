/* Reads a frame into a struct packet: a plain one in place, and any other by walking it. */
#pragma once

#include "walk.h"

/* A frame in place, past an Ethernet header and at most one tag. */
struct view {
	const __u8 *at, *end;
	__u64 bytes;
	__be16 type;
	bool raw_ip;
};

INLINE struct view view_of(const struct context *context)
{
	struct __sk_buff *skb = context->ctx;
	struct xdp_md *xdp = context->ctx;
	bool tc = context->site == SITE_TC, simulated = context->site == SITE_SIMULATION;
	struct view view = {.raw_ip = simulated ? context->record->raw_ip : hook.raw_ip};

	view.at = (void *)(long)(tc ? skb->data : xdp->data);
	view.end = (void *)(long)(tc ? skb->data_end : xdp->data_end);
	if (simulated)
		view.bytes = context->record->length;
	else if (tc)
		view.bytes = skb->len;
	else
		view.bytes = unlikely(hook.frags) ? bpf_xdp_get_buff_len(xdp) : view.end - view.at;

	if (unlikely(view.at + ETH_HLEN + 4 > view.end))
		return view;
	if (unlikely(view.raw_ip)) {
		view.type = type_of_raw_ip(*view.at);
		return view;
	}
	view.type = *(const __be16 *)(view.at + 2 * ETH_ALEN);
	view.at += ETH_HLEN;
	if (unlikely(view.type == bpf_htons(ETH_P_8021Q))) {
		view.type = *(const __be16 *)(view.at + 2);
		view.at += 4;
	}
	return view;
}

/* Reads whole TCP, UDP and ICMP packets. Returns false for the rest. */
INLINE bool parse_plain(struct packet *packet, const __u8 *at, const __u8 *end, __be16 type)
{
	if (likely(type == bpf_htons(ETH_P_IP))) {
		const struct iphdr *ip = (const void *)at;

		if (unlikely(at + sizeof(*ip) + TRANSPORT_BYTES > end || *at != 0x45 ||
			     ip->frag_off & bpf_htons(IPV4_MORE_FRAGMENTS | IPV4_OFFSET)))
			return false;
		read_ipv4(packet, ip);
		at += sizeof(*ip);
	} else if (type == bpf_htons(ETH_P_IPV6)) {
		if (unlikely(at + sizeof(struct ipv6hdr) + TRANSPORT_BYTES > end))
			return false;
		read_ipv6(packet, (const void *)at);
		at += sizeof(struct ipv6hdr);
	} else {
		return false;
	}

	if (packet->protocol == IPPROTO_UDP) {
		read_ports(packet, at);
	} else if (packet->protocol == IPPROTO_TCP) {
		if (unlikely(at + TCP_BYTES > end))
			return false;
		read_ports(packet, at);
		read_tcp_flags(packet, at);
	} else if (is_icmp(packet->protocol)) {
		read_icmp(packet, at);
	} else {
		return false;
	}
	return true;
}

/* Describes a merged packet as its segments, each of which has the headers on the wire. */
INLINE void unmerge(struct __sk_buff *skb, struct packet *packet, bool raw_ip)
{
	__u32 link = raw_ip ? 0 : ETH_HLEN, size = skb->gso_size;
	__u32 network = is_ipv6(packet) ? sizeof(struct ipv6hdr) : sizeof(struct iphdr);
	__u8 words = 2 << 4; /* UDP's header, as TCP gives the length of its own */

	if (packet->protocol == IPPROTO_TCP)
		bpf_skb_load_bytes(skb, link + network + 12, &words, 1);
	__u32 ip_headers = network + (words >> 4) * 4, headers = link + ip_headers;

	if (skb->len <= headers)
		return;
	/* A sender on this machine, such as a virtual one, may leave gso_segs for later. */
	packet->segments = skb->gso_segs ?: (skb->len - headers + size - 1) / size;
	packet->bytes += (packet->segments - 1) * headers;
	packet->ip_length = ip_headers + size;
}

/* Returns false if the packet is not plain and careful is false. */
INLINE bool parse(const struct context *context, const struct view *view, struct packet *packet,
		  bool careful)
{
	struct __sk_buff *skb = context->ctx;
	bool tc = context->site == SITE_TC;

	packet->segments = 1;
	packet->bytes = view->bytes;
	if (unlikely(!parse_plain(packet, view->at, view->end, view->type))) {
		if (!careful)
			return false;
		if (tc)
			walk_tc(skb, packet, view->raw_ip);
		else
			walk_xdp(context->ctx, packet, view->raw_ip);
	}
	if (tc && skb->gso_size)
		unmerge(skb, packet, view->raw_ip);
	return careful || packet->family != FAMILY_LINK_LOCAL;
}
