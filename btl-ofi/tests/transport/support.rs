//! Transports that talk to each other over loopback, in one process.

use std::{
    env,
    path::PathBuf,
    time::{Duration, Instant},
};

use btl_ofi::{Config, MrMode, OfiDriver, survey};
use osc_rdma::{
    btl::{Btl, BtlError, Driver, Event, PeerId, Registration, RemoteRegion, RemoteSlice, Token},
    memory::Span,
};

/// How long a test waits for something that must happen.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Default settings, with the libfabric of the MPI under test.
pub fn defaults() -> Config {
    let prefix = env::var_os("RSRDMA_TEST_MPI").map(PathBuf::from);
    Config { library_directory: prefix.map(|prefix| prefix.join("lib")), ..Config::default() }
}

/// The provider that speaks TCP with no layer above it: `net` until 1.17, then `tcp`.
pub fn plain_tcp() -> &'static str {
    if survey(&defaults()).unwrap().version == "1.17" { "net" } else { "tcp" }
}

/// Settings that keep a provider's traffic on this host.
pub fn config(provider: &str, mr_mode: MrMode) -> Config {
    let has_loopback = provider != "shm" && !provider.starts_with("verbs");
    let interface = has_loopback.then(|| "lo".into());
    Config { provider_include: vec![provider.into()], interface, mr_mode, ..defaults() }
}

/// Opens the one provider that the settings include.
pub fn open(config: &Config) -> Box<dyn Btl> {
    OfiDriver::new(config.clone()).open(&config.provider_include[0]).unwrap()
}

/// Transports that all know each other: number `i` is `PeerId(i)` to all.
pub struct Group(pub Vec<Box<dyn Btl>>);

impl Group {
    pub fn new(config: &Config, size: usize) -> Self {
        Self::of((0..size).map(|_| open(config)).collect())
    }

    pub fn of(mut all: Vec<Box<dyn Btl>>) -> Self {
        let addresses: Vec<_> = all.iter().map(|btl| btl.address().to_vec()).collect();
        for btl in &mut all {
            for (index, address) in addresses.iter().enumerate() {
                assert_eq!(btl.add_peer(address), Ok(PeerId(index as u32)));
            }
        }
        Self(all)
    }

    /// Polls all until one has an event.
    pub fn event(&mut self) -> (usize, Event) {
        until(|| self.0.iter_mut().enumerate().find_map(|(index, btl)| Some((index, btl.poll()?))))
    }

    /// Sends `len` bytes from the first, if there is room.
    pub fn send(&mut self, to: u32, len: usize) -> bool {
        let Some(buffer) = self.0[0].reserve(PeerId(to), len).unwrap() else { return false };
        buffer.fill(7);
        self.0[0].send(PeerId(to)).unwrap();
        true
    }

    /// Registers memory with the second.
    pub fn register(&mut self, memory: Span) -> (Registration, RemoteSlice) {
        // SAFETY: the tests' memory outlives its registrations.
        let registration = unsafe { self.0[1].register(memory) }.unwrap();
        let region = RemoteRegion::parse(PeerId(1), &registration.publish()).unwrap();
        (registration, region.slice(0, memory.len()).unwrap())
    }

    /// Writes from the first, and waits for the outcome.
    pub fn write(&mut self, bytes: &[u8], to: RemoteSlice) -> Result<(), BtlError> {
        let from = Span::new(bytes.as_ptr().cast_mut(), bytes.len());
        // SAFETY: this waits until the transfer is over.
        unsafe { self.0[0].write(from, to, Token(1)) }.unwrap();
        until(|| match self.event() {
            (0, Event::Transferred(Token(1), outcome)) => Some(outcome),
            _ => None,
        })
    }
}

/// Repeats `attempt` until it succeeds.
pub fn until<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(found) = attempt() {
            return found;
        }
        assert!(start.elapsed() < PATIENCE, "timed out");
        std::thread::yield_now();
    }
}
