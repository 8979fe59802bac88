/* The coarse clock: the monotonic clock, read once a tick.
 *
 * Even the kernel's own coarse clock is a helper call, and where returns are hardened against
 * speculation a call costs as much as the rest of a packet. Reading the tick count is not a call.
 * So the first packet of a tick reads the precise clock, and stores it above the count's low bits.
 */
#pragma once

#include "maps.h"

enum {
	TICK_MASK = (1 << 20) - 1
};

INLINE __u64 precise_clock(void)
{
	return bpf_ktime_get_ns() << WORD_SHIFT;
}

/* Returns false if the clock is stale and careful is false. */
INLINE bool coarse_clock(__u64 *now, bool careful)
{
	__u64 tick = bpf_jiffies64(), clock = READ_ONCE(control.clock);

	if (unlikely((clock ^ tick) & TICK_MASK)) {
		if (!careful)
			return false;
		clock = (precise_clock() & ~(__u64)TICK_MASK) | (tick & TICK_MASK);
		WRITE_ONCE(control.clock, clock);
	}
	*now = clock & ~(__u64)TICK_MASK;
	return true;
}
