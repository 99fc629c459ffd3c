// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// Whose packets cross each link, and how full its queue is.
//
// A flow is known by its two ports. They survive bridges, routing between namespaces and most
// NAT, where the packet's socket does not, and swapped they match the replies.
#pragma once
#include "identity.h"

struct owner {
    u64 socket;
    u32 pid, unused;
};
MAP(flows, MAP_LRU, u32, struct owner, 32768, 0);

// The last packet of a flow that a timer sent, and not a program or the other end.
struct timed_packet {
    u64 at_ns, doing;
};
MAP(timed_packets, MAP_LRU, u32, struct timed_packet, 4096, 0);
MAP(drops_seen, MAP_LRU, u64, u32, 16384, 0); // by queue, or by queue and CPU
MAP(per_cpu_mark, MAP_PER_CPU, u32, u64, 1, 0);

struct backlog {
    u64 bytes;
    u32 packets;
};

enum { ETH_IP = 0x0008, ETH_IPV6 = 0xdd86, PROTOCOL_TCP = 6, PROTOCOL_UDP = 17 };
enum { TCP_IN_RECOVERY = 3, BARE_ACK_BYTES = 86 }; // over IPv6, with timestamps

INLINE u32 packet_flow(struct sk_buff *packet, u8 *header) {
    u8 ip[12];
    u32 protocol, offset, ports = 0;
    read_kernel(ip, sizeof(ip), header);
    if (packet->protocol == ETH_IP && !(ip[6] & 0x1f) && !ip[7]) {
        protocol = ip[9];
        offset = (ip[0] & 15) * 4;
    } else if (packet->protocol == ETH_IPV6) {
        protocol = ip[6];
        offset = 40;
    } else {
        return 0;
    }
    if (protocol == PROTOCOL_TCP || protocol == PROTOCOL_UDP)
        read_kernel(&ports, sizeof(ports), header + offset);
    return ports;
}

INLINE u32 socket_flow(struct sock *socket) {
    return __builtin_bswap16(socket->__sk_common.skc_num) | socket->__sk_common.skc_dport << 16;
}

INLINE u32 read_flow(struct sock *socket) {
    return __builtin_bswap16(READ(socket->__sk_common.skc_num)) |
           READ(socket->__sk_common.skc_dport) << 16;
}

INLINE u32 either_way(u32 flow) { return MIN(flow, flow << 16 | flow >> 16); }

INLINE void note_timer(u32 flow, enum doing doing) {
    struct timed_packet packet = {monotonic_ns(), doing};
    flow = either_way(flow);
    map_update(&timed_packets, &flow, &packet, ANY);
}

INLINE u32 owner_of(u32 flow) {
    struct owner *owner = flow ? map_lookup(&flows, &flow) : 0;
    return owner ? owner->pid : 0;
}

// Outside a send call the current task may only be flushing a queue, so a claim made there
// never replaces one for the same socket.
NOINLINE void claim_flow(u32 flow, u64 socket, bool in_send_call) {
    struct task_struct *task = current_task();
    struct owner *known = map_lookup(&flows, &flow), owner = {socket, pid_of(task)};
    if (!task->pid || task->flags & PF_KTHREAD)
        return;
    if (known && known->socket == socket && (!in_send_call || known->pid == owner.pid))
        return;
    map_update(&flows, &flow, &owner, ANY);
    name_task(task);
}

INLINE u32 count_packet(struct sk_buff *packet, u32 flow, enum use kind) {
    struct usage_key key = {.kind = kind, .resource = link_id(packet->dev)};
    key.pid = owner_of(flow);
    key.peer = owner_of(flow << 16 | flow >> 16);
    if (add_usage(&key, packet->len, 0))
        name_link(packet->dev);
    return key.pid;
}

// A bulk sender's packets leave from softirqs, so its send calls are the surer sign.
SEC("tp_btf/sock_send_length") int on_send(u64 *args) {
    struct sock *socket = (void *)args[0];
    u32 family = socket->__sk_common.skc_family;
    if ((family == AF_INET || family == AF_INET6) && socket->__sk_common.skc_dport)
        claim_flow(socket_flow(socket), args[0], 1);
    return 0;
}

SEC("tp_btf/net_dev_queue") int on_transmit(u64 *args) {
    struct sk_buff *packet = (void *)args[0];
    struct cpu *cpu = this_cpu();
    u32 flow = packet_flow(packet, READ(packet->head) + packet->network_header);
    u64 socket = (u64)READ(packet->sk);
    if (flow && socket && cpu && !cpu->softirq && !cpu->in_timer && !cpu->in_irq)
        claim_flow(flow, socket, 0);
    if (flow && socket && cpu && cpu->softirq == VEC_TIMER + 1 && packet->len <= BARE_ACK_BYTES)
        note_timer(flow, LATE_ACK);
    count_packet(packet, flow, LINK_TX);
    return 0;
}

SEC("tp_btf/netif_receive_skb") int on_receive(u64 *args) {
    struct sk_buff *packet = (void *)args[0];
    struct cpu *cpu = this_cpu();
    u32 sender = count_packet(packet, packet_flow(packet, READ(packet->data)), LINK_RX);
    if (cpu)
        cpu->packet_sender = sender, cpu->packet_socket = 0;
    return 0;
}

// pfifo_fast counts by CPU, and a sum over all CPUs is too slow for each packet. Its rings give
// the length, and one packet picked at random gives bytes that are right on average.
INLINE void add_band(struct backlog *backlog, struct ptr_ring *ring) {
    u32 size = READ(ring->size), head = READ(ring->consumer_head);
    u32 packets = (READ(ring->producer) + size - head) % size;
    struct sk_buff **slots = READ(ring->queue);
    if (!packets && READ(slots[head % size])) // the two ends also meet when it is full
        packets = size;
    if (!packets)
        return;
    struct sk_buff *picked = READ(slots[(head + random_u32() % packets) % size]);
    backlog->packets += packets;
    backlog->bytes += (u64)packets * READ(picked->len);
}

// This CPU's copy of a per-CPU variable. It lies as far off as that of our own per-CPU map does.
INLINE void *on_this_cpu(void *variable) {
    u32 first = 0;
    void *own = map_lookup(&per_cpu_mark, &first);
    struct bpf_array *map = (void *)&per_cpu_mark;
    u64 own_at, map_at; // as numbers, on which the verifier allows any sum
    read_kernel(&own_at, sizeof(own_at), &own);
    read_kernel(&map_at, sizeof(map_at), &map);
    map = (void *)map_at;
    return variable + (own_at - (u64)READ(map->pptrs[0]));
}

// The packet may already be freed here.
SEC("tp_btf/qdisc_enqueue") int on_enqueue(u64 *args) {
    struct Qdisc *qdisc = (void *)args[0];
    struct netdev_queue *queue = (void *)args[1];
    struct usage_key key = {.kind = LINK_QUEUE, .resource = link_id(queue->dev)};
    struct backlog backlog = {qdisc->qstats.backlog, qdisc->q.qlen};
    u32 drops = qdisc->qstats.drops;
    u64 id = args[0];
    if (qdisc->flags & TCQ_F_CPUSTATS && has_bands()) {
        struct pfifo_fast_priv *bands = (void *)qdisc + OFFSET(qdisc->privdata);
        backlog = (struct backlog){};
        add_band(&backlog, &bands->q[0].ring);
        add_band(&backlog, &bands->q[1].ring);
        add_band(&backlog, &bands->q[2].ring);
        struct gnet_stats_queue *own = on_this_cpu(READ(qdisc->cpu_qstats));
        drops = READ(own->drops); // a drop is counted by the CPU that brought the packet
        id = (u64)own;
    }
    add_usage(&key, backlog.bytes + bytes_in_nic(queue), backlog.packets);
    u32 *seen = map_lookup(&drops_seen, &id);
    if (seen && drops > *seen) {
        key.kind = LINK_DROPS;
        add_usage(&key, drops - *seen, 0);
    }
    if (!seen)
        map_update(&drops_seen, &id, &drops, ANY);
    else if (*seen != drops) // every CPU that sends reads this line, so leave it clean
        *seen = drops;
    return 0;
}

SEC("tp_btf/tcp_retransmit_skb") int on_retransmit(u64 *args) {
    struct inet_connection_sock *connection = (void *)args[0];
    struct sock *socket = (void *)args[0];
    struct cpu *cpu = this_cpu();
    u32 flow = socket_flow(socket);
    if (cpu && cpu->softirq == VEC_TIMER + 1)
        note_timer(flow, socket->__sk_common.skc_state == TCP_SYN_SENT ? SYN_RESENT : DATA_RESENT);
    // Outside recovery it is only a probe, which a slow peer provokes by delaying its ACK.
    if (READ_BIT(connection->icsk_ca_state, connection) < TCP_IN_RECOVERY)
        return 0;
    struct usage_key key = {.kind = RETRANSMIT, .pid = owner_of(flow)};
    key.peer = owner_of(flow << 16 | flow >> 16);
    add_usage(&key, 1, 0);
    return 0;
}
