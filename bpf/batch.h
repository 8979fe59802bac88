/* Programs that are run on a batch of requests instead of being attached. */
#pragma once

#include "path.h"

TABLE(queries, struct query, 1);
struct batch batch SEC(".data.batch");

DEFINE_JUDGE(judge_record, struct xdp_md, SITE_SIMULATION)

/* Puts one recorded packet through the data path, on the record's clock. */
static long simulate_record(__u32 index, struct xdp_md **context)
{
	struct record *record = entry(&records, index);
	struct xdp_md *ctx = *context;

	if (!record)
		return 1;
	__u64 kept = record->kept, held = ctx->data_end - ctx->data;

	barrier_var(kept);
	record->outcome = OUTCOMES;
	if (kept < ETH_HLEN || kept > RECORD_BYTES ||
	    (kept != held && bpf_xdp_adjust_tail(ctx, kept - held)) ||
	    bpf_xdp_store_bytes(ctx, 0, record->data, kept))
		return 0;

	record->outcome = judge_record(ctx, index, judge_record_begin(ctx, index));
	return 0;
}

/* Reads one source's buckets under one rule, or charges one for what it took on other hosts. */
GLOBAL int answer_query(__u32 index)
{
	struct query *query = entry(&queries, index);
	struct packet packet = {.bytes = ETH_ZLEN, .segments = 1};
	struct judge judge = {&packet};

	if (!query || !judge_with(&judge, query->rule))
		return 0;
	judge.state = entry(&rule_states, judge.rule->slot);
	if (!judge.state)
		return 0;
	packet.source = query->address;
	packet.family = query->family;
	packet.now = packet.precise_now = batch.time << WORD_SHIFT;
	if (!batch.time) {
		coarse_clock(&packet.now, true);
		packet.precise_now = precise_clock();
	}
	if (query->withhold) {
		__u64 owed = operate(&judge, query->meter, PEEK, 0, true);
		__u64 debit = excess(query->least_owed, owed) + query->debit;

		return debit && operate(&judge, query->meter, DEBIT, debit, true);
	}

	query->standing = standing_of(&judge, false, true);
	query->banned_for = auto_banned_for(&packet, judge.rule);
	for (int kind = 0; kind < METER_SUBNET_SHARE; kind++) {
		query->owed[kind] = operate(&judge, kind, PEEK, 0, true);
		query->excess[kind] = excess(operate(&judge, kind, CHECK, TRY_AGAIN, true),
					     depth_of(&judge.rule->meter[kind], query->standing));
	}
	return 0;
}

static long next_query(__u32 index, void *unused)
{
	answer_query(index);
	return 0;
}
