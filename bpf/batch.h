/* Programs that are run on a batch of requests instead of being attached. */
#pragma once

#include "parse.h"
#include "path.h"

TABLE(records, struct record, 1);
TABLE(queries, struct query, 1);
struct batch batch SEC(".data.batch");

/* Puts one recorded packet through the data path, on the record's clock. */
GLOBAL int simulate_record(struct xdp_md *ctx, __u32 index)
{
	struct record *record = entry(&records, index);

	if (!record)
		return 0;
	__u64 kept = record->kept;

	barrier_var(kept);
	if (kept < ETH_HLEN || kept > RECORD_BYTES ||
	    bpf_xdp_adjust_tail(ctx, kept - bpf_xdp_get_buff_len(ctx)) ||
	    bpf_xdp_store_bytes(ctx, 0, record->data, kept)) {
		record->outcome = OUTCOMES;
		return 0;
	}

	struct packet packet = {.bytes = record->length, .segments = 1};

	parse(ctx, SITE_SIMULATION, &packet, ctx->data, ctx->data_end, record->raw_ip);
	packet.now = packet.precise_now = record->time << WORD_SHIFT;
	packet.connection = record->connection;
	struct decision decision = decide(ctx, SITE_SIMULATION, &packet);

	record->rule = decision.rule;
	record->outcome = decision.outcome;
	return 0;
}

static long next_record(__u32 index, struct xdp_md **ctx)
{
	simulate_record(*ctx, index);
	return 0;
}

/* Reads one source's buckets under one rule, or charges one for what it took on other hosts. */
GLOBAL int answer_query(__u32 position)
{
	struct query *query = entry(&queries, position);
	rule_t *rule = query ? rule_at(query->rule) : NULL;

	if (!query || !rule)
		return 0;
	struct packet packet = {
		.source = query->address,
		.family = query->family,
		.bytes = ETH_ZLEN,
		.segments = 1,
	};

	read_clocks(&packet);
	if (batch.time)
		packet.now = packet.precise_now = batch.time << WORD_SHIFT;
	if (query->debit)
		return !operate(&packet, query->rule, query->debit_meter, DEBIT, query->debit);

	__u32 standing = standing_of(&packet, rule, query->rule, false);

	query->standing = standing;
	query->banned_for = auto_banned_for(&packet, query->rule);
	for (int kind = 0; kind < METER_SUBNET_SHARE; kind++) {
		__u64 depth = depth_of(&rule->meter[kind], standing);
		__u64 needed = operate(&packet, query->rule, kind, CHECK, -1ULL);

		query->owed[kind] = operate(&packet, query->rule, kind, PEEK, 0);
		query->excess[kind] = needed - lesser(needed, depth);
	}
	return 0;
}

static long next_query(__u32 index, void *unused)
{
	answer_query(index);
	return 0;
}
