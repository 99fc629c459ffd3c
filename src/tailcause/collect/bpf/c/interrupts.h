// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// Times softirqs, and notes when the current task is not the one doing the work.
#pragma once
#include "state.h"

SEC("tp_btf/softirq_entry") int on_softirq_entry(u64 *args) {
    struct cpu *cpu = this_cpu();
    if (cpu) {
        cpu->softirq = args[0] + 1;
        cpu->softirq_since_ns = monotonic_ns();
        cpu->packet_sender = cpu->packet_socket = 0;
    }
    return 0;
}

SEC("tp_btf/softirq_exit") int on_softirq_exit(u64 *args) {
    struct cpu *cpu = this_cpu();
    if (!cpu || !cpu->softirq)
        return 0;
    u64 now_ns = monotonic_ns(), dur_ns = now_ns - cpu->softirq_since_ns;
    u32 vector = args[0];
    if (vector == VEC_NET_RX || vector == VEC_NET_TX)
        cpu->net_ns += dur_ns;
    else
        cpu->other_ns += dur_ns;
    cpu->softirq = 0;
    struct host_bin *bin = vector == VEC_NET_RX ? host_bin(now_ns) : 0;
    if (bin) {
        bin->net_rx_count++;
        bin->net_rx_ns += dur_ns;
    }
    return 0;
}

INLINE int set_in_irq(u32 value) {
    struct cpu *cpu = this_cpu();
    if (cpu)
        cpu->in_irq = value;
    return 0;
}

SEC("tp_btf/irq_handler_entry") int on_irq_entry(u64 *args) { return set_in_irq(1); }
SEC("tp_btf/irq_handler_exit") int on_irq_exit(u64 *args) { return set_in_irq(0); }
