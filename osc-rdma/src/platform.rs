//! What the engine is given: transports, memory, settings, and the few services of MPI that it needs.

use std::{
    io,
    sync::{Arc, LazyLock},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use crate::{
    btl::Driver,
    error::Result,
    memory::{Device, SharedMemory},
    sizes::RdmaSizes,
};

/// The library that the engine lives in.
pub trait Runtime: Send + Sync {
    /// Drives the library's other traffic. It may re-enter the engine, which holds no lock meanwhile.
    fn progress(&self);

    /// Sees to it that the next message or collective calls
    /// [`complete_unflushed`](crate::Engine::complete_unflushed). It must not enter the engine, or wait.
    fn watch_traffic(&self) {}

    /// Whether several application threads may be in a window that is created now.
    fn is_threaded(&self) -> bool;

    /// Starts a thread that takes none of the application's signals.
    fn spawn_progress_thread(&self, work: Box<dyn FnOnce() + Send>) -> io::Result<JoinHandle<()>>;

    /// The time since some fixed moment. The engine reads no other clock.
    fn now(&self) -> Duration {
        static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);
        EPOCH.elapsed()
    }

    /// Gives the core to another thread. The engine holds no lock meanwhile.
    fn yield_now(&self) {
        thread::yield_now();
    }

    /// Names the call in which this thread waits, and its window, which has this [label](crate::Hints::label).
    fn describe_call(&self, _label: usize) -> Option<String> {
        None
    }

    /// Where the program has called from, as the end of a message.
    fn describe_caller(&self) -> String {
        String::new()
    }

    /// Shows the user one line.
    fn warn(&self, message: &str);
}

/// The ranks that create a window together. The engine uses it only while it creates the window.
pub trait Collective {
    /// This process's rank.
    fn rank(&self) -> usize;

    /// The number of ranks.
    fn size(&self) -> usize;

    /// Mostly the same for the same ranks, and different for others. Only speed depends on it.
    fn label(&self) -> usize;

    /// Every rank's bytes, in rank order. All ranks give equally many.
    fn all_gather(&self, mine: &[u8]) -> Result<Vec<u8>>;

    /// Sets each bit that any rank has set. All ranks give equally many.
    fn all_reduce_or(&self, bits: &mut [u8]) -> Result<()>;

    /// Divides the ranks into groups. Each names the members of its own, in order.
    fn split(&self, members: &[u32]) -> Result<Box<dyn Collective + '_>>;

    /// Whether the ranks are so few that a collective or a load more costs more than all bytes saved.
    /// All ranks must answer alike.
    fn is_small(&self) -> bool {
        self.size() <= 32
    }
}

/// What the engine of one process works with.
pub struct Platform {
    /// The transports, in order of preference.
    pub drivers: Vec<Box<dyn Driver>>,
    /// Where windows get memory that peers can map.
    pub shared_memory: Option<Arc<dyn SharedMemory>>,
    /// The device whose memory may be in windows and buffers, if there is one.
    pub device: Option<Arc<dyn Device>>,
    /// The surrounding library.
    pub runtime: Arc<dyn Runtime>,
    /// Equal in the processes that can share memory.
    pub host: u64,
    /// A random name for this process.
    pub id: u64,
    /// A random number that a peer must know for its messages to be read.
    pub secret: u64,
}

/// The settings of one process.
#[derive(Clone, Debug)]
pub struct Config {
    /// Whether a progress thread serves peers while the application computes.
    pub helper_thread: bool,
    /// The most workers that the windows of a threaded program are spread over.
    pub workers: usize,
    /// Whether erroneous calls with an evident meaning are carried out.
    pub lenient: bool,
    /// How long a wait may last before it says what it waits for.
    pub stall_after: Duration,
    /// Whether such a wait fails, and its window with it.
    pub stall_is_error: bool,
    /// When to use RDMA, by the name of the BTL.
    pub rdma_sizes: Vec<(&'static str, RdmaSizes)>,
    /// The bytes of messages that all peers together may have under way to this process, beyond the least
    /// that each needs.
    pub credit: usize,
    /// Parameters, with their values, that all ranks of a window must have in common.
    pub agreed: Vec<(String, String)>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            helper_thread: true,
            workers: 4,
            lenient: false,
            stall_after: Duration::from_secs(60),
            stall_is_error: false,
            rdma_sizes: Vec::new(),
            credit: 48 << 20,
            agreed: Vec::new(),
        }
    }
}
