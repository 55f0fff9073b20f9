//! All that this transport knows about particular providers, beyond what `fi_getinfo` says.

use osc_rdma::btl::Capabilities;

use crate::bulk::PADDING;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// Room for the engine's headers beside a power of two of data.
const HEADERS: usize = 256;

/// Enough polls to drain `ofi_rxm` before closing: each takes up to 32 messages, and few are left by then.
const RXM_LAST_POLLS: usize = 64;

/// How a thread can sleep until traffic comes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wait {
    /// On the completion queue's descriptor, if the provider gives one.
    Queue,
    /// On a wait set's descriptor, because `fi_trywait` does nothing.
    Set,
    /// It cannot.
    Never,
}

/// How the origin learns that a write is visible at its target.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Delivery {
    /// `FI_DELIVERY_COMPLETE` means what it says.
    Complete,
    /// It reads the last byte back, at once, if the endpoint says that a read never passes a write.
    OrderedRead,
    /// It reads the last byte back when the write has completed.
    LaterRead,
}

/// What carries out writes and reads at the target.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rdma {
    /// The provider's code, when the target polls.
    Software,
    /// The NIC.
    Hardware,
    /// Either, by the generation of the device, which the endpoint tells.
    Efa,
}

/// What shows that two interfaces are on one network.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Networks {
    /// libfabric's name for their fabric.
    ByFabric,
    /// Their IP subnet as well. verbs has one name for all of RoCE, and for all InfiniBand subnets that
    /// keep the default prefix.
    BySubnet,
}

/// What of an endpoint is not told of `FI_HMEM`, though its domain is. Told, it would pass each new message buffer
/// to `cudaHostRegister`, which may wait for a kernel that waits for the message. No message is in device memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WithoutHmem {
    /// All of it is told.
    Nothing,
    /// Its receiving side.
    Receives,
    /// All of it. Its writes and reads go by their operands' descriptors.
    Endpoint,
}

/// How to treat one provider.
#[derive(Clone, Copy, Debug)]
pub struct Quirks {
    /// Its name, with its layers.
    pub provider: &'static str,
    /// It reaches only the processes of its own host.
    pub host_only: bool,
    /// It runs over the kernel's IP stack, so a site's choice of TCP interfaces applies to it.
    pub over_ip: bool,
    /// It answers a read by one copy into a socket, behind a short header.
    pub rotates_reads: bool,
    /// It writes the parts of a long message to a socket as they are.
    pub gathers: bool,
    /// What shows that two of its interfaces are on one network.
    pub networks: Networks,
    /// A fabric that it lists, but that cannot carry long messages.
    pub unfit_network: Option<&'static str>,
    /// Unless it is asked for `FI_REMOTE_COMM` alone, it starts `shm` too.
    pub has_own_shm: bool,
    /// It caches none of the registrations that it is asked for.
    pub lacks_cache: bool,
    /// It pins local operands without asking for `FI_MR_LOCAL`, and fails the operation if it cannot. A
    /// registration finds that out beforehand, and leaves the pages in its cache.
    pub pins_operands: bool,
    /// It locks memory for buffers of its own only when it first needs them.
    pub locks_late: bool,
    /// It sizes the NIC's event queue by the completion queue, and aborts if many senders overflow it.
    pub needs_default_queue: bool,
    /// By default only its NIC matches messages, and it aborts if too many find no buffer posted.
    pub needs_hybrid_matching: bool,
    /// When a write is visible. Where that takes a read, atomics fetch.
    pub delivery: Delivery,
    /// What carries out writes and reads.
    pub rdma: Rdma,
    /// Its writes and reads never call CUDA, though it refuses to promise that, for the sake of its messages.
    pub passes_device_operands: bool,
    /// What keeps it from calling CUDA as its buffers grow.
    pub without_hmem: WithoutHmem,
    /// Its atomics, if it claims any, work.
    pub atomics: bool,
    /// Its atomics pass each other, whatever order it states.
    pub reorders_atomics: bool,
    /// An injected message needs no more polling, and its loss is reported.
    pub injects: bool,
    /// How often to poll before closing. `ofi_rxm` reads what has come only after it has freed the
    /// connection, then posts the buffer to that connection again, and crashes.
    pub last_polls: usize,
    /// How a thread can sleep until traffic comes.
    pub wait: Wait,
    /// How many buffers to keep posted.
    pub receives: usize,
    /// The sizes that suit it.
    pub capabilities: Capabilities,
}

/// The cautious treatment, for providers that are not listed.
const UNKNOWN: Quirks = Quirks {
    provider: "",
    host_only: false,
    over_ip: false,
    rotates_reads: false,
    gathers: false,
    networks: Networks::ByFabric,
    unfit_network: None,
    has_own_shm: false,
    lacks_cache: false,
    pins_operands: false,
    locks_late: false,
    needs_default_queue: false,
    needs_hybrid_matching: false,
    delivery: Delivery::LaterRead,
    rdma: Rdma::Software,
    passes_device_operands: false,
    without_hmem: WithoutHmem::Nothing,
    atomics: true,
    reorders_atomics: false,
    injects: false,
    last_polls: 0,
    wait: Wait::Queue,
    receives: 64,
    capabilities: Capabilities {
        max_message: 64 * KIB + HEADERS,
        max_in_flight: MIB,
        rdma_threshold: 256 * KIB,
        read_threshold: 64 * KIB,
        rdma_step: 4 * MIB,
    },
};

/// The kernel holds what is not received yet, so a few buffers do, and they stay in the cache. An
/// injected message is no faster here, and could wait behind a full socket or be lost unnoticed.
const TCP: Quirks = Quirks {
    over_ip: true,
    rotates_reads: true,
    gathers: true,
    delivery: Delivery::Complete,
    receives: 8,
    capabilities: Capabilities {
        max_message: 512 * KIB + HEADERS,
        max_in_flight: 8 * MIB,
        rdma_threshold: 32 * KIB,
        read_threshold: 32 * KIB,
        rdma_step: MIB,
    },
    ..UNKNOWN
};

/// `ofi_rxm` copies and cuts up messages past 16 KiB. It takes 32 from TCP at a time, and queues those
/// that find no posted buffer as unexpected.
const TCP_RXM: Quirks = Quirks {
    gathers: false,
    last_polls: RXM_LAST_POLLS,
    receives: 32,
    capabilities: Capabilities {
        max_message: 256 * KIB + HEADERS,
        max_in_flight: 2 * MIB,
        read_threshold: 8 * KIB,
        ..TCP.capabilities
    },
    ..TCP
};

/// A write completes when the target's NIC has it, which may be before its memory does.
///
/// `ofi_rxm` sends an atomic as a message, and frees its buffer when the answer comes. Unlike TCP, verbs
/// may report the send later than that. The buffer is then freed twice, and some atomic never ends.
const VERBS_RXM: Quirks = Quirks {
    networks: Networks::BySubnet,
    delivery: Delivery::OrderedRead,
    rdma: Rdma::Hardware,
    passes_device_operands: true,
    without_hmem: WithoutHmem::Endpoint,
    locks_late: true,
    atomics: false,
    injects: true,
    last_polls: RXM_LAST_POLLS,
    ..UNKNOWN
};

/// Before 2.1 it states an order of reads and writes that it has never had.
const CXI: Quirks = Quirks {
    reorders_atomics: true,
    pins_operands: true,
    needs_default_queue: true,
    needs_hybrid_matching: true,
    without_hmem: WithoutHmem::Receives,
    delivery: Delivery::Complete,
    rdma: Rdma::Hardware,
    injects: true,
    ..UNKNOWN
};

/// A message of more than 64 KiB waits a round trip for the receiver's consent.
///
/// It has no wait object before 2.5. Since then, `fi_trywait` never clears the descriptor, and nothing
/// announces the timer by which it repeats a refused packet.
const EFA: Quirks = Quirks {
    unfit_network: Some("efa-direct"),
    has_own_shm: true,
    lacks_cache: true,
    delivery: Delivery::Complete,
    rdma: Rdma::Efa,
    wait: Wait::Never,
    capabilities: Capabilities { max_message: 64 * KIB - PADDING, ..UNKNOWN.capabilities },
    ..UNKNOWN
};

/// Best first. Providers that are not listed rank where `UNKNOWN` stands.
const TABLE: &[Quirks] = &[
    Quirks { provider: "cxi", ..CXI },
    Quirks { provider: "efa", ..EFA },
    Quirks { provider: "opx", wait: Wait::Never, ..UNKNOWN },
    Quirks { provider: "psm2", wait: Wait::Never, ..UNKNOWN },
    Quirks { provider: "verbs;ofi_rxm", ..VERBS_RXM },
    Quirks { provider: "tcp", ..TCP },
    // What became `tcp` in 1.18. It claims atomics, but has none.
    Quirks { provider: "net", atomics: false, wait: Wait::Set, ..TCP },
    Quirks { provider: "tcp;ofi_rxm", ..TCP_RXM },
    Quirks { provider: "net;ofi_rxm", wait: Wait::Never, ..TCP_RXM },
    // Below TCP, because it also answers on plain Ethernet.
    Quirks { provider: "psm3", wait: Wait::Never, ..UNKNOWN },
    UNKNOWN,
    // Under manual progress, traffic does not touch the descriptors of these.
    Quirks {
        provider: "sockets",
        over_ip: true,
        delivery: Delivery::Complete,
        wait: Wait::Never,
        ..UNKNOWN
    },
    Quirks {
        provider: "verbs;ofi_rxd",
        networks: Networks::BySubnet,
        wait: Wait::Never,
        ..UNKNOWN
    },
    Quirks { provider: "udp;ofi_rxd", over_ip: true, wait: Wait::Never, ..UNKNOWN },
    // In 1.17, an atomic that asks for delivery-complete and does not fetch frees its buffer twice.
    Quirks { provider: "shm", host_only: true, wait: Wait::Never, ..UNKNOWN },
    Quirks { provider: "sm2", host_only: true, wait: Wait::Never, ..UNKNOWN },
];

/// A provider's place in the order of preference: lower is better.
pub fn rank(provider: &str) -> usize {
    let position = |name| TABLE.iter().position(|quirks| quirks.provider == name);
    position(provider).or(position(UNKNOWN.provider)).unwrap_or_default()
}

/// How to treat a provider.
pub fn of(provider: &str) -> &'static Quirks {
    &TABLE[rank(provider)]
}
