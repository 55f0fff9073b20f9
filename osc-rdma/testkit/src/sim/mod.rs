//! Simulated hosts: two BTLs, shared memory and devices, all within this process.
//!
//! The BTLs are as unkind as their contract allows. They hold messages back at either end, reorder them,
//! refuse them, read a transfer's source as late as they can, and spoil each buffer once it is no longer
//! the engine's. Every interface has its own peer numbers, and every registration its own base and key.
//! Whatever the contract forbids is a panic.

mod btl;
mod device;
mod doorbell;
mod memory;
mod network;
pub(crate) mod scheduler;

use std::sync::Arc;

pub use device::SimDevice;
use fastrand::Rng;
pub use memory::Heaps;
pub use network::{Counts, Fault, Network};
use osc_rdma::btl::{Capabilities, Driver, Offload, Reach, Wakeup};
use osc_rdma::reduce::Op;
pub use scheduler::TraceEvent;

use crate::{Equipment, Subject};

/// How a simulated BTL behaves.
#[derive(Clone, Copy, Debug)]
pub struct Behavior {
    /// What it tells the engine.
    pub capabilities: Capabilities,
    /// How many polls each stage of a message or transfer is usually held back for, at most.
    pub delay: u8,
    /// How many in a hundred reservations and transfers it refuses for no reason.
    pub refusals: u8,
    /// How many in a hundred transfers are over when their call returns.
    pub immediate: u8,
    /// How many messages may wait for one process.
    pub queue: usize,
    /// What wakes a progress thread.
    pub wakeup: Wakeup,
    /// How many elements a fabric atomic may cover.
    pub atomic_limit: usize,
    /// An operation that its atomics lack.
    pub lacks: Option<Op>,
    /// Whether it says that its transfers need no CPU at the target, which is always so.
    pub offload: Option<Offload>,
}

impl Behavior {
    /// Prompt, in order and roomy.
    pub const CALM: Self = Self {
        capabilities: Capabilities {
            max_message: 8192,
            max_in_flight: 1 << 18,
            rdma_threshold: 1 << 14,
            read_threshold: 1 << 12,
            rdma_step: 1 << 18,
        },
        delay: 0,
        refusals: 0,
        immediate: 12,
        queue: usize::MAX,
        wakeup: Wakeup::Traffic,
        atomic_limit: 0,
        lacks: None,
        offload: None,
    };

    /// Late, out of order and as cramped as the engine permits.
    pub const HOSTILE: Self = Self {
        capabilities: Capabilities {
            max_message: Capabilities::MIN_MESSAGE,
            max_in_flight: 4096,
            rdma_threshold: 512,
            read_threshold: 128,
            rdma_step: 2048,
        },
        delay: 8,
        refusals: 20,
        immediate: 12,
        queue: 6,
        wakeup: Wakeup::Doorbell,
        atomic_limit: 4,
        lacks: None,
        offload: None,
    };

    /// As [`HOSTILE`](Self::HOSTILE), with a NIC that refuses nothing.
    pub const NIC: Self = Self {
        refusals: 0,
        lacks: Some(Op::Prod),
        offload: Some(Offload { max_buffered: 64, max_vector: 1024 }),
        ..Self::HOSTILE
    };

    /// Anything between the two.
    pub fn random(rng: &mut Rng) -> Self {
        let max_message = *pick(rng, &[Capabilities::MIN_MESSAGE, 301, 1024, 8192]);
        let max_in_flight = max_message * rng.usize(1..64);
        let rdma_threshold = *pick(rng, &[1, 64, 2048, usize::MAX]);
        Self {
            capabilities: Capabilities {
                max_message,
                max_in_flight,
                rdma_threshold,
                read_threshold: rdma_threshold / 4,
                rdma_step: *pick(rng, &[100, 4096, 1 << 20]),
            },
            delay: *pick(rng, &[0, 2, 8, 40]),
            refusals: *pick(rng, &[0, 5, 50]),
            immediate: *pick(rng, &[0, 12, 12, 100]),
            queue: *pick(rng, &[1, 8, usize::MAX]),
            wakeup: *pick(rng, &[Wakeup::Doorbell, Wakeup::Traffic, Wakeup::Never]),
            atomic_limit: *pick(rng, &[0, 1, 16]),
            lacks: *pick(rng, &[None, Some(Op::Sum), Some(Op::Replace), Some(Op::NoOp)]),
            offload: (rdma_threshold < usize::MAX && rng.bool()).then(|| Offload {
                max_buffered: *pick(rng, &[1, 64, 4096]),
                max_vector: *pick(rng, &[7, 100, 4096]),
            }),
        }
    }
}

pub(crate) fn pick<'a, T>(rng: &mut Rng, choices: &'a [T]) -> &'a T {
    &choices[rng.usize(..choices.len())]
}

/// Which ranks share a host, and which BTLs they have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Topology {
    /// Both BTLs, and so many consecutive ranks on each host.
    RanksPerHost(usize),
    /// Both BTLs, and so many hosts, which get one rank each in turn.
    RoundRobin(usize),
    /// One host, whose ranks still reach each other, and themselves, only through the fabric.
    FabricOnly,
}

impl Topology {
    /// Both BTLs, and all ranks on one host.
    pub const ONE_HOST: Self = Self::RanksPerHost(usize::MAX);
}

/// The hosts of one job.
pub struct Simulation {
    topology: Topology,
    /// The BTL within a host, called `"near"`.
    pub near: Network,
    /// The BTL between hosts, called `"far"`.
    pub far: Network,
    /// The shared memory.
    pub heaps: Heaps,
}

impl Simulation {
    /// Hosts whose BTLs both behave in this way.
    pub fn new(topology: Topology, behavior: Behavior) -> Self {
        Self::seeded(topology, [behavior; 2], fastrand::u64(..))
    }

    /// Hosts whose near and far BTL behave in these ways, and draw their whims from `seed`.
    pub fn seeded(topology: Topology, [near, far]: [Behavior; 2], seed: u64) -> Self {
        Self {
            topology,
            near: Network::new(
                "near",
                Reach::Host,
                Behavior { atomic_limit: 0, offload: None, ..near },
                seed,
            ),
            far: Network::new("far", Reach::Anywhere, far, !seed),
            heaps: Heaps::default(),
        }
    }
}

impl Subject for Simulation {
    fn equip(&self, rank: usize) -> Equipment {
        let host = self.host(rank);
        let near = (self.topology != Topology::FabricOnly).then_some(&self.near);
        let driver = |network: &Network| -> Box<dyn Driver> {
            Box::new(btl::SimDriver { network: network.clone(), rank, host })
        };
        let first = near.unwrap_or(&self.far).behavior;
        Equipment {
            has_transfers: first.capabilities.rdma_threshold < usize::MAX,
            has_atomics: first.atomic_limit > 0,
            drivers: near.into_iter().chain([&self.far]).map(driver).collect(),
            shared_memory: Some(Arc::new(self.heaps.of(rank, host))),
        }
    }

    fn host(&self, rank: usize) -> u64 {
        let number = match self.topology {
            Topology::RanksPerHost(ranks) => rank / ranks,
            Topology::RoundRobin(hosts) => rank % hosts,
            Topology::FabricOnly => 0,
        };
        // The names of real hosts differ in every byte.
        (number as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15)
    }
}
