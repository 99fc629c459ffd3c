// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// One object, so that the probes share their maps. The loader turns on what the kernel supports.
#include "block.h"
#include "gpu.h"
#include "interrupts.h"
#include "memory.h"
#include "network.h"
#include "refusals.h"
#include "sched.h"
#include "sockets.h"

// Run by the loader, on itself, to learn how deep its PID namespace is.
SEC("raw_tp") int own_pid_level(void *args) { return current_task()->thread_pid->level; }

char LICENSE[] SEC("license") = "GPL";
