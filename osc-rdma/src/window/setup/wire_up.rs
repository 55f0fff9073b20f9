//! Connecting a window's ranks: each registers its memory, publishes its keys, and starts to serve the others.

use std::{
    borrow::Cow,
    sync::{Arc, Mutex},
};

use smallvec::SmallVec;

use super::{
    Own,
    modex::Survey,
    negotiate,
    precedent::Precedent,
    published::{self, ForAll, ForHost, Published, Record},
    rdma_rules,
    registration::LocalKey,
    round::{Failure, Host, agree, agreed_failure, exchange, gather},
    storage::Storage,
};
use crate::{
    btl::{Reach, Registration},
    device_rdma::DeviceRegistrar,
    drivers::Candidate,
    engine::Engine,
    error::{Error, ErrorClass, Result},
    memory::{DeviceShare, device::MemoryKind, process_locks::ProcessLocks, region::Regions},
    platform::Collective,
    protocol::{Dispatcher, Expected, Exposed, Origin},
    span::{Allocation, Span},
    window::options::{Flavor, Hints},
    worker::pool::Assignment,
};

/// A window's worker, and its memory's key in each of that worker's BTLs.
type Registered = (Assignment<Dispatcher>, Vec<LocalKey>);

/// One for this host's BTL, and then one for the BTL to other hosts if that is another.
type PerBtl<T> = SmallVec<[T; 2]>;

/// What a window holds for as long as it is served: its registrations, and its mappings of peers.
pub(in crate::window) struct Bindings {
    keys: Vec<LocalKey>,
    mappings: Vec<Allocation>,
    /// A worker that stops drops its own reference, while mapped operations may still use them.
    _range_locks: Arc<ProcessLocks>,
    device_mappings: Mutex<Vec<Allocation>>,
}

impl Bindings {
    fn new(keys: Vec<LocalKey>, range_locks: &Arc<ProcessLocks>) -> Self {
        let (mappings, device_mappings) = Default::default();
        Self { keys, mappings, _range_locks: range_locks.clone(), device_mappings }
    }

    /// Device memory has to be unmapped before its owner frees it. No operation may follow.
    pub(in crate::window) fn unmap_devices(&self) {
        _ = self.device_mappings.lock().map(|mut mappings| mappings.clear());
    }
}

/// A window that is registered by a [`Precedent`], and that peers may use before this rank has heard from all.
pub(super) struct Proposal {
    registered: Registered,
    _expected: Expected,
}

/// All that is known before any BTL is involved.
pub(super) struct WireUp<'a> {
    pub(super) engine: &'a Engine,
    pub(super) ranks: &'a dyn Collective,
    pub(super) own: &'a Own,
    pub(super) survey: &'a Survey,
    pub(super) storage: &'a Storage,
    pub(super) range_locks: Arc<ProcessLocks>,
    pub(super) flavor: Flavor,
    pub(super) hints: Hints,
}

impl WireUp<'_> {
    /// Registers as for the precedent, whose survey this must have, and adds that to what this rank `says`. Any failure
    /// is left for [`Self::connect`] to meet again and report.
    ///
    /// # Safety
    /// The storage and its memory must outlive the result.
    pub(super) unsafe fn propose(
        &self,
        precedent: &Precedent,
        says: &mut Vec<u8>,
    ) -> Option<Proposal> {
        let drivers = self.drivers(0).ok()?.into_iter();
        let chosen = drivers.map(|(_, driver)| Some((driver, driver.choice()?.into())));
        // SAFETY: the caller's promise.
        let (registered, record) =
            unsafe { self.register(&chosen.collect::<Option<PerBtl<_>>>()?) }.ok()?;
        let worker = Some(&registered.0).filter(|it| it.address.id == precedent.own_worker())?;
        let _expected = Expected::new(worker, self.own.window)?;
        precedent.propose(&record, says).then_some(Proposal { registered, _expected })
    }

    /// Serves a window whose proposal all ranks have made. It fails only if the engine has stopped.
    ///
    /// # Safety
    /// As for [`Self::connect`].
    pub(super) unsafe fn accept(
        &self,
        Proposal { registered: (worker, keys), _expected }: Proposal,
        published: &Published,
    ) -> Result<(Origin, Bindings)> {
        let mut bindings = Bindings::new(keys, &self.range_locks);
        // SAFETY: the caller's promise.
        Ok((unsafe { self.serve(worker, &mut bindings, published, &[]) }?, bindings))
    }

    /// Connects the ranks, with the `first`-th driver for those on one host. A small window's records are returned too.
    ///
    /// # Safety
    /// The storage and its memory must outlive the bindings, and those the origin.
    pub(super) unsafe fn connect(
        &self,
        first: usize,
    ) -> Result<(Origin, Bindings, Option<Published>)> {
        let drivers = self.drivers(first)?;
        let choose = |&(index, driver)| {
            let is_settled = self.survey.is_settled[index];
            Ok((driver, negotiate::choose(self.engine, self.ranks, is_settled, driver)?))
        };
        let chosen: PerBtl<_> = drivers.iter().map(choose).collect::<Result<_>>()?;
        let host = Host::new(self.ranks, &self.survey.neighbours)?;

        // SAFETY: the caller's promise.
        let registered = unsafe { self.register(&chosen) }.map_err(failure);
        let ((worker, keys), published) = Published::exchange(self.ranks, &host, registered)?;
        let (_own_share, shares) = self.share_device_memory(&host)?;
        let mut bindings = Bindings::new(keys, &self.range_locks);
        let strangers: PerBtl<_> =
            bindings.keys.iter().map(|key| self.count_strangers(key, &published)).collect();
        let (mut unserved, mut kept) = (Some((worker, published)), None);
        let mut serve = |bindings: &mut Bindings| {
            let (worker, published) = unserved.take().expect("a window is served once");
            // SAFETY: the caller's promise, and an origin that is not returned goes before the bindings.
            let origin = unsafe { self.serve(worker, bindings, &published, &shares) }?;
            kept = Some(published).filter(|_| self.ranks.is_small());
            origin.check().map(|()| origin)
        };

        // No rank sends before the last round, by which every rank serves the window. That is this one,
        // unless some rank lacks an address.
        let knows_all = strangers.iter().all(|&count| count == 0);
        let served = knows_all.then(|| serve(&mut bindings)).transpose().map_err(failure);
        let (served, knowing) =
            exchange(self.ranks, 1, served.map(|served| (served, vec![knows_all.into()])))?;
        let origin = match served {
            Some(origin) if knowing.is_uniform() => origin,
            _ => {
                let connected = self.exchange_addresses(&host, &bindings.keys, &strangers)?;
                let served =
                    connected.and_then(|()| served.map_or_else(|| serve(&mut bindings), Ok));
                agree(self.ranks, served.map_err(failure))?
            }
        };
        Ok((origin, bindings, kept))
    }

    /// The drivers in use, each with its index.
    fn drivers(&self, first: usize) -> Result<PerBtl<(usize, &Candidate)>> {
        let mut candidates = self.engine.drivers.iter().enumerate().skip(first);
        let local = candidates
            .next()
            .ok_or_else(|| agreed_failure(ErrorClass::Win, "no BTL is enabled"))?;
        let mut drivers = SmallVec::from_iter([local]);
        if let (Some(rank), Reach::Host) = (self.survey.elsewhere, local.1.reach) {
            let cause = format!(
                "ranks 0 and {rank} are on different hosts, and no enabled BTL crosses hosts"
            );
            let remote = candidates.find(|(_, driver)| driver.reach == Reach::Anywhere);
            drivers.push(remote.ok_or_else(|| agreed_failure(ErrorClass::Win, cause))?);
        }
        Ok(drivers)
    }

    /// Whether the ranks may give element types to the NIC.
    pub(super) fn wants_atomics(&self) -> bool {
        let Survey { single_intrinsic, has_device_memory, .. } = *self.survey;
        self.flavor != Flavor::Dynamic && single_intrinsic && !has_device_memory
    }

    /// Finds the window a worker, and registers its memory there. Returns the record to publish as well.
    unsafe fn register(
        &self,
        chosen: &[(&Candidate, Cow<'_, str>)],
    ) -> Result<(Registered, Record)> {
        // Mapped operations take no worker's lock, so a window of mapped peers needs no worker of its own.
        let will_be_mapped = self.survey.elsewhere.is_none() && self.survey.is_shareable;
        let is_mapped =
            self.flavor == Flavor::Shared || self.flavor != Flavor::Dynamic && will_be_mapped;
        let mut worker =
            self.engine.pool.assign(self.engine.pool.runtime().is_threaded() && !is_mapped);
        let interfaces: PerBtl<_> = loop {
            match chosen.iter().map(|(driver, offer)| driver.interface(&worker, offer)).collect() {
                Err(error) if worker.index > 0 => {
                    tracing::info!("no further worker can be opened: {error}")
                }
                outcome => break outcome?,
            }
            worker.fall_back();
        };

        let Own { window, disp_unit, kind, control, memory: shared } = *self.own;
        let memory = if kind == MemoryKind::Host { self.storage.memory } else { Span::EMPTY };
        let Engine { pool, warnings, .. } = self.engine;
        let register = |(driver, interface)| {
            let rdma = |open: &mut _| {
                rdma_rules::choose(&pool.config, (self.flavor, self.hints), driver, open)
            };
            let wants_atomics = self.wants_atomics();
            // SAFETY: the caller's promise.
            unsafe {
                LocalKey::new(&worker, (driver, interface), memory, wants_atomics, (rdma, warnings))
            }
        };
        let drivers = chosen.iter().map(|&(driver, _)| driver);
        let mut keys = Vec::with_capacity(chosen.len());
        for pair in drivers.zip(interfaces) {
            keys.push(register(pair)?);
        }
        if let (MemoryKind::Device, Some(device), Some(key)) =
            (kind, self.engine.device.as_deref(), keys.last_mut().filter(|key| key.rdma.is_some()))
        {
            let interface = key.btl.interface;
            let registrar = DeviceRegistrar { worker: &worker, interface, device, warnings };
            // SAFETY: the caller's promise.
            key.registration = unsafe { registrar.window(self.storage.memory) };
        }
        let publish = |reach| {
            let key = keys.iter().find(|key| key.btl.reach == reach);
            key.map_or(Registration::NOTHING, LocalKey::publish)
        };
        let for_all = ForAll {
            worker: worker.address.id,
            window,
            size: self.storage.memory.len() as u64,
            disp_unit,
            kind,
            atomics: keys[keys.len() - 1].atomics,
            registration: publish(Reach::Anywhere),
        };
        let for_host = ForHost {
            control,
            range_locks: self.range_locks.share,
            memory: shared,
            address: self.storage.memory.start().addr() as u64,
            registration: publish(Reach::Host),
        };
        Ok(((worker, keys), published::record(&for_all, &for_host)))
    }

    /// This rank's share of its device memory, and the description of each neighbour's: none if no rank has any.
    fn share_device_memory(&self, host: &Host<'_>) -> Result<(DeviceShare, Vec<Vec<u8>>)> {
        const USUAL_LEN: usize = 96;
        if !self.survey.has_device_memory {
            return Ok(Default::default());
        }
        let device = self.engine.device.as_ref().filter(|_| self.own.kind == MemoryKind::Device);
        let share = device.and_then(|device| {
            let share = device.export(self.storage.memory);
            share.inspect_err(|cause| tracing::info!(%cause, "cannot share device memory")).ok()
        });
        let share = share.unwrap_or_default();
        host.gather(USUAL_LEN, &share.description).map(|all| (share, all))
    }

    /// How many of the ranks that a BTL reaches have a worker whose address it lacks.
    fn count_strangers(&self, key: &LocalKey, published: &Published) -> usize {
        let is_stranger = |&rank: &usize| !key.knows(published.of(rank).worker);
        match key.btl.reach {
            Reach::Anywhere => (0..self.ranks.size()).filter(is_stranger).count(),
            Reach::Host => {
                self.survey.neighbours.iter().map(|&rank| rank as usize).filter(is_stranger).count()
            }
        }
    }

    /// Gives each BTL the addresses of the ranks that it reaches. The inner error is this rank's alone.
    fn exchange_addresses(
        &self,
        host: &Host<'_>,
        keys: &[LocalKey],
        strangers: &[usize],
    ) -> Result<Result<()>> {
        const USUAL_LEN: usize = 128;
        let mut outcome = Ok(());
        for (key, &strangers) in keys.iter().zip(strangers) {
            // A worker that has stopped has no address, which fails each rank that tries to use it.
            let mine = key.address(strangers).unwrap_or_default();
            outcome = outcome.and(match key.btl.reach {
                Reach::Host => {
                    host.gather(USUAL_LEN, &mine)?.iter().try_for_each(|said| key.connect(said))
                }
                Reach::Anywhere => {
                    let usual_len = if self.ranks.is_small() { USUAL_LEN } else { 0 };
                    let all = gather(self.ranks, usual_len, Ok(&mine))?;
                    (0..self.ranks.size()).try_for_each(|rank| key.connect(all.of(rank)))
                }
            });
        }
        Ok(outcome)
    }

    /// Describes every peer, and starts to serve them.
    unsafe fn serve(
        &self,
        worker: Assignment<Dispatcher>,
        bindings: &mut Bindings,
        published: &Published,
        shares: &[Vec<u8>],
    ) -> Result<Origin> {
        let Self { engine, storage, .. } = *self;
        let mut mappings = Mappings::default();
        let table = self.describe(&bindings.keys, published, shares, &mut mappings)?;
        (bindings.mappings, bindings.device_mappings) = (mappings.host, mappings.device.into());
        let regions = match self.flavor {
            Flavor::Dynamic => Regions::dynamic(self.hints.max_attach),
            _ => Regions::fixed(storage.memory, self.own.kind),
        };
        let exposed = Exposed {
            label: self.hints.label,
            regions,
            control: storage.control,
            range_locks: self.range_locks.clone(),
            device: super::device(engine, self.hints).cloned(),
            shared_memory: engine.shared_memory.clone(),
            warnings: engine.warnings.clone(),
        };
        // SAFETY: the caller has the storage and the bindings outlive the origin.
        unsafe { Origin::new(worker, table, exposed, (&engine.threads, &engine.unflushed)) }
    }
}

/// The peers' memory that a window keeps mapped.
#[derive(Default)]
pub(super) struct Mappings {
    pub(super) host: Vec<Allocation>,
    pub(super) device: Vec<Allocation>,
}

fn failure(error: Error) -> Failure {
    Failure::new(ErrorClass::Win, error)
}
