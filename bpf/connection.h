/* Whether a packet belongs to a connection, which can earn it a second chance. */
#pragma once

#include <linux/in.h>

#include "packet.h"

/* The parts of the kernel's conntrack interface that are used here. */
struct nf_conn {
	unsigned long status;
} __attribute__((preserve_access_index));

struct bpf_ct_opts {
	__s32 netns_id;
	__s32 error;
	__u8 l4proto;
	__u8 dir;
	__u8 reserved[2];
};

enum {
	CONNTRACK_REPLY = 1,
	CONNTRACK_ASSURED = 1 << 2
};

extern struct nf_conn *bpf_xdp_ct_lookup(struct xdp_md *, struct bpf_sock_tuple *, __u32,
					 struct bpf_ct_opts *, __u32)
__ksym __weak;
extern struct nf_conn *bpf_skb_ct_lookup(struct __sk_buff *, struct bpf_sock_tuple *, __u32,
					 struct bpf_ct_opts *, __u32)
__ksym __weak;
extern void bpf_ct_release(struct nf_conn *) __ksym __weak;

enum {
	FIRST_UNPRIVILEGED_PORT = 1024,
	REPLY_PORT_SHIFT = 34 + WORD_SHIFT, /* 17 s */
	CONNECTION_MASK = 3,
	CONNECTION_PENDING = 3, /* none yet, but that may change within a clock tick */
};

INLINE bool is_ephemeral(__u16 port)
{
	return port >= settings.ephemeral_first && port <= settings.ephemeral_last;
}

INLINE void fill_tuple(struct bpf_sock_tuple *tuple, const struct packet *packet, bool ipv6)
{
	if (ipv6) {
		*(struct address *)tuple->ipv6.saddr = packet->source;
		*(struct address *)tuple->ipv6.daddr = packet->destination;
		tuple->ipv6.sport = packet->source_port;
		tuple->ipv6.dport = packet->port;
	} else {
		tuple->ipv4.saddr = packet->source.word[0];
		tuple->ipv4.daddr = packet->destination.word[0];
		tuple->ipv4.sport = packet->source_port;
		tuple->ipv4.dport = packet->port;
	}
}

INLINE __u32 tuple_size(struct bpf_sock_tuple *tuple, bool ipv6)
{
	return ipv6 ? sizeof(tuple->ipv6) : sizeof(tuple->ipv4);
}

INLINE __u32 release_for_state(struct bpf_sock *socket)
{
	if (!socket)
		return 0;
	__u32 state = socket->state;

	bpf_sk_release(socket);
	return state;
}

/* Returns the state of the socket that would take the packet, or 0 if there is none. */
INLINE __u32 socket_state(void *ctx, struct bpf_sock_tuple *tuple, bool ipv6, bool tcp)
{
	__u32 size = tuple_size(tuple, ipv6), state;

	if (!tcp)
		return release_for_state(
			bpf_sk_lookup_udp(ctx, tuple, size, BPF_F_CURRENT_NETNS, 0));
	state = release_for_state(bpf_skc_lookup_tcp(ctx, tuple, size, BPF_F_CURRENT_NETNS, 0));
	barrier_var(state); /* the verifier wants the two kinds of socket read by separate code */
	return state;
}

INLINE __u32 ask_conntrack(void *ctx, enum site site, struct bpf_sock_tuple *tuple, bool ipv6,
			   __u8 protocol)
{
	struct bpf_ct_opts options = {.netns_id = BPF_F_CURRENT_NETNS, .l4proto = protocol};
	__u32 size = tuple_size(tuple, ipv6);
	struct nf_conn *tracked =
		site == SITE_TC ? bpf_skb_ct_lookup(ctx, tuple, size, &options, sizeof(options)) :
				  bpf_xdp_ct_lookup(ctx, tuple, size, &options, sizeof(options));

	if (!tracked)
		return CONNECTION_NONE;
	bool assured = tracked->status & CONNTRACK_ASSURED;

	bpf_ct_release(tracked);
	if (options.dir == CONNTRACK_REPLY)
		return CONNECTION_REPLY;
	return assured && protocol == IPPROTO_TCP ? CONNECTION_OPEN : CONNECTION_NONE;
}

INLINE __u32 ask_kernel(void *ctx, enum site site, const struct packet *packet, bool ipv6)
{
	const __u32 unconnected = 1 | 1 << BPF_TCP_LISTEN | 1 << BPF_TCP_CLOSE;
	const __u32 half_open = 1 << BPF_TCP_SYN_RECV | 1 << BPF_TCP_NEW_SYN_RECV;
	struct bpf_sock_tuple tuple __attribute__((aligned(8))) = {};
	bool tcp = packet->protocol == IPPROTO_TCP;
	bool ephemeral = is_ephemeral(bpf_ntohs(packet->port));
	__u32 found = CONNECTION_NONE, state = 0;

	fill_tuple(&tuple, packet, ipv6);
	if (tcp || ephemeral)
		state = socket_state(ctx, &tuple, ipv6, tcp) & 31;
	if (half_open >> state & 1)
		return CONNECTION_PENDING;

	if (!(unconnected >> state & 1) && state != BPF_TCP_TIME_WAIT) {
		if (tcp)
			found = CONNECTION_OPEN;
		if (ephemeral) {
			/* No connection comes from port 0, so this finds only a listener. */
			*(ipv6 ? &tuple.ipv6.sport : &tuple.ipv4.sport) = 0;
			if (!socket_state(ctx, &tuple, ipv6, tcp))
				return CONNECTION_REPLY;
			fill_tuple(&tuple, packet, ipv6);
		}
	}
	if (!uses(packet, USES_CONNTRACK))
		return found;
	__u32 tracked = ask_conntrack(ctx, site, &tuple, ipv6, packet->protocol);

	/* Conntrack may pick a connection up midway, with its directions swapped. A listener is
	 * surer. */
	return found && ephemeral ? found : tracked ?: found;
}

INLINE __u32 *reply_port_slot(__u16 port)
{
	return &control.reply_port[port % (sizeof(control.reply_port) / sizeof(__u32))];
}

INLINE __u32 reply_port_mark(__u16 port, __u64 now)
{
	return port << 16 | (__u16)(now >> REPLY_PORT_SHIFT);
}

/* An entry of the cache is a flow's hash plus a time, above the answer. An answer holds for one
 * tick. "Open" holds for a moment, whose end varies by flow: a server has many such flows, and
 * unlike replies they still pay a budget.
 */
INLINE __u64 stamp_of(__u64 hash, __u64 now, bool open)
{
	__u64 time = open ? (__u64)moment(now + (__u32)hash) << 2 : now;

	return (hash + time) & ~(__u64)CONNECTION_MASK;
}

INLINE __u64 *cached_connection(const struct packet *packet, __u64 *hash)
{
	*hash = hash_of_flow(packet, (__u64)packet->protocol << 32 |
					     (__u64)packet->source_port << 16 | packet->port);
	return entry(&flows, *hash >> 48);
}

INLINE __u32 look_up_connection(void *ctx, enum site site, const struct packet *packet)
{
	if (!packet)
		return CONNECTION_NONE;
	__u64 hash, *cached = cached_connection(packet, &hash);

	if (!cached)
		return CONNECTION_NONE;
	__u32 found = is_ipv6(packet) ? ask_kernel(ctx, site, packet, true) :
					ask_kernel(ctx, site, packet, false);
	__u16 port = bpf_ntohs(packet->port);

	if (found == CONNECTION_PENDING)
		return CONNECTION_NONE;
	if (found == CONNECTION_REPLY && packet->protocol == IPPROTO_UDP && !is_ephemeral(port))
		*reply_port_slot(port) = reply_port_mark(port, packet->now);
	WRITE_ONCE(*cached, stamp_of(hash, packet->now, found == CONNECTION_OPEN) | found);
	return found;
}

GLOBAL __u32 connection_xdp(struct xdp_md *ctx, const struct packet *packet)
{
	return look_up_connection(ctx, SITE_XDP, packet);
}

GLOBAL __u32 connection_tc(struct __sk_buff *ctx, const struct packet *packet)
{
	return look_up_connection(ctx, SITE_TC, packet);
}

/* UDP replies come to ephemeral ports, unless NAT chose the port. Any other port gets a lookup too,
 * but a flooded one only once a tick, until a reply has been found there.
 */
INLINE bool may_be_udp_reply(const struct packet *packet, struct tally *tally, bool careful)
{
	__u16 port = bpf_ntohs(packet->port);

	if (port < FIRST_UNPRIVILEGED_PORT || likely(tally->asked == packet->now + port))
		return false;
	if (port >= settings.ephemeral_first)
		return true;
	if (may_call(packet, careful) &&
	    reply_port_mark(port, packet->now) - *reply_port_slot(port) > 1)
		tally->asked = packet->now + port;
	return uses(packet, USES_CONNTRACK);
}

/* Returns an enum connection or NEEDS_CARE. */
INLINE __u32 connection_of(const struct context *context, const struct packet *packet,
			   struct tally *tally, bool careful)
{
	if ((packet->flags & (PACKET_PORTS | PACKET_SYN)) != PACKET_PORTS)
		return CONNECTION_NONE;
	if (context->site == SITE_SIMULATION)
		return context->record->connection & CONNECTION_MASK;
	if (packet->protocol == IPPROTO_UDP ? !may_be_udp_reply(packet, tally, careful) :
					      packet->protocol != IPPROTO_TCP)
		return CONNECTION_NONE;

	__u64 hash, *cached = cached_connection(packet, &hash),
		    known = cached ? READ_ONCE(*cached) : 0;

	if ((known ^ stamp_of(hash, packet->now, false)) <= CONNECTION_MASK)
		return known & CONNECTION_MASK;
	if (known == (stamp_of(hash, packet->now, true) | CONNECTION_OPEN))
		return CONNECTION_OPEN;
	if (!may_call(packet, careful))
		return NEEDS_CARE;
	/* A call needs the packet in memory, and the quick copy keeps its own in registers. */
	struct packet flow = {packet->source,
			      packet->destination,
			      packet->now,
			      .source_port = packet->source_port,
			      .port = packet->port,
			      .family = packet->family,
			      .protocol = packet->protocol};
	const struct packet *argument = careful ? packet : &flow;
	__u32 found = context->site == SITE_TC ? connection_tc(context->ctx, argument) :
						 connection_xdp(context->ctx, argument);

	if (found == CONNECTION_REPLY)
		tally->asked = 0;
	return found & CONNECTION_MASK;
}
