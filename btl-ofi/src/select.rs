//! Chooses among providers, and explains the choice.

use std::env;

use libfabric_sys::Library;
use osc_rdma::btl::{BtlError, Capabilities, Offers};

use crate::{
    Config, GpuDirect, MrMode,
    fabric::{self, Atomics, Demands, Info},
    interface::{self, Filter},
    quirks::{self, Rdma},
    transfers::MAX_ATOMIC,
    transport::Plan,
};

/// A NIC's receive buffers take one part in this many of the memory that may be locked.
const RECEIVE_SHARE: usize = 32;

/// The providers that this process could open, and why it could not open the others.
pub fn offers(library: &'static Library, config: &Config) -> Offers {
    let found = Info::query(library, None, demands(config.mr_mode));
    let mut names: Vec<_> = found.iter().map(Info::provider).collect();
    names.sort_by_key(|name| {
        (place_in(&config.provider_include, name), quirks::rank(name), name.clone())
    });
    names.dedup();

    let mut offers = Offers::default();
    for name in &names {
        // Ranks keep the provider that they fall back to, and this one would cut off the other hosts.
        let is_unwanted = quirks::of(name).host_only
            && config.provider_include.is_empty()
            && !offers.usable.is_empty();
        match forbidden(config, name).map_or_else(|| rails(&found, name, config), Err) {
            Ok(_) if is_unwanted => offers.refused.push(format!("{name} (reaches only this host)")),
            Ok(_) => offers.usable.push(name.clone()),
            Err(why) => offers.refused.push(format!("{name} ({why})")),
        }
    }

    let built_in = fabric::providers(library);
    let asked_for = match config.provider_include.is_empty() {
        true => built_in.iter().filter(|name| !is_layer(name)).collect::<Vec<_>>(),
        false => config.provider_include.iter().collect(),
    };
    for absent in
        asked_for.into_iter().filter(|&entry| !names.iter().any(|name| names_it(entry, name)))
    {
        let why =
            forbidden(config, absent).unwrap_or_else(|| why_absent(library, &built_in, absent));
        offers.refused.push(format!("{absent} ({why})"));
    }
    if let Ok(filter) = env::var("FI_PROVIDER") {
        offers.refused.push(format!("all that FI_PROVIDER={filter} hides"));
    }
    offers
}

/// Whether to ask a provider for `FI_HMEM`. The process may make its CUDA context much later.
pub fn wants_hmem(config: &Config, provider: &str) -> Result<(), BtlError> {
    let has_nic = config.offload.unwrap_or(quirks::of(provider).rdma != Rdma::Software);
    match config.gpu_direct {
        GpuDirect::Off => Err(BtlError::Unsupported("gpu_direct is off".into())),
        _ if !has_nic => Err(BtlError::Unsupported(format!("{provider} has no RDMA by a NIC"))),
        _ if !(config.has_gpu_driver)() => {
            Err(BtlError::Unregistered("libfabric has not loaded the CUDA driver".into()))
        }
        _ => Ok(()),
    }
}

/// The names of the interfaces that a provider could be opened on.
pub fn interfaces(library: &'static Library, config: &Config, provider: &str) -> Vec<String> {
    let found = Info::query(library, Some(provider), demands(config.mr_mode));
    let all = rails(&found, provider, &Config { rails: usize::MAX, ..config.clone() });
    let mut names: Vec<_> = all.iter().flatten().map(|info| info.interface().name).collect();
    names.sort();
    names
}

/// How to open a provider: with `FI_HMEM`, unless `hmem` says why not.
pub fn plan(
    library: &'static Library,
    config: &Config,
    provider: &str,
    hmem: Result<(), BtlError>,
) -> Result<Plan, String> {
    let mut quirks = *quirks::of(provider);
    if let Some(lockable) = config.lockable.filter(|_| quirks.rdma != Rdma::Software) {
        let fitting = lockable / RECEIVE_SHARE / quirks.capabilities.max_message;
        quirks.receives = quirks.receives.min(fitting.max(2));
    }
    let query = |atomics| {
        let (mr_mode, remote_only) = (config.mr_mode, quirks.has_own_shm);
        let demands = Demands::Transport { mr_mode, atomics, remote_only, hmem: hmem.is_ok() };
        rails(&Info::query(library, Some(provider), demands), provider, config)
    };
    let plain = match query(Atomics::None) {
        Ok(rails) if hmem.is_err() || rails.iter().all(Info::has_hmem) => rails,
        Err(why) if hmem.is_err() => return Err(why),
        _ => return Err(format!("{provider} offers no FI_HMEM")),
    };
    // Atomics are asked for only if that changes nothing else about the endpoint.
    let outline = |info: &Info| (info.interface(), info.modes(), info.max_operation());
    let with_atomics = ([Atomics::Ordered, Atomics::Unordered].into_iter())
        .filter(|&atomics| {
            quirks.atomics && !(atomics == Atomics::Ordered && quirks.reorders_atomics)
        })
        .filter_map(|atomics| {
            // Order has its price, and is of no use unless it holds for atomics of every size.
            let is_fit = |rails: &Vec<Info>| {
                atomics == Atomics::Unordered || rails[0].ordered_atomics() >= MAX_ATOMIC
            };
            query(atomics).ok().filter(is_fit)
        })
        .find(|rails| rails.iter().map(outline).eq(plain.iter().map(outline)));
    Ok(Plan {
        atomics: with_atomics.is_some(),
        rails: with_atomics.unwrap_or(plain),
        quirks,
        offload: config.offload,
        bars_cuda: hmem.is_ok()
            && config.gpu_direct != GpuDirect::Force
            && !quirks.passes_device_operands,
        hmem,
        queue_size: config.queue_size.unwrap_or(usize::MAX).max(1),
        memory_hooks: config.memory_hooks,
        warms_up: quirks.locks_late && config.lockable.is_some(),
        caches_device_buffers: config.caches_device_buffers,
        caches_origins: quirks.lacks_cache && allows_cache(config),
    })
}

/// Under a limit, kept registrations would take the locked memory that windows need. And a user who has
/// chosen libfabric's monitor, or has turned its cache off, may not trust the MPI library's hooks.
fn allows_cache(config: &Config) -> bool {
    config.lockable.is_none()
        && env::var_os("FI_MR_CACHE_MONITOR").is_none()
        && env::var_os("FI_MR_CACHE_MAX_COUNT").is_none_or(|count| count != "0")
}

fn demands(mr_mode: MrMode) -> Demands {
    Demands::Transport { mr_mode, atomics: Atomics::None, remote_only: false, hmem: false }
}

/// The entries of `found` that `provider` would be opened on: at least one.
fn rails(found: &[Info], provider: &str, config: &Config) -> Result<Vec<Info>, String> {
    let quirks = quirks::of(provider);
    let (infos, interfaces): (Vec<_>, Vec<_>) = (found.iter())
        .filter(|info| {
            info.provider() == provider && info.max_operation() > Capabilities::MIN_MESSAGE
        })
        .map(|info| (info, info.interface()))
        .filter(|(_, interface)| quirks.unfit_network != Some(&interface.network))
        .unzip();
    if infos.is_empty() {
        return Err("has no interface with reliable messages and RDMA".into());
    }
    let filter = Filter::new(config, quirks.over_ip, &interfaces);
    let chosen = interface::choose(&interfaces, quirks.networks, &filter, (config.gpu)());
    if chosen.is_empty() {
        let mut known: Vec<_> = interfaces.into_iter().map(|interface| interface.name).collect();
        known.sort();
        known.dedup();
        let setting = match (&config.interface, &filter) {
            (Some(_), _) => "",
            (None, Filter::Include(_)) => "; see btl_tcp_if_include",
            (None, Filter::Exclude(_)) => "; see btl_tcp_if_exclude",
        };
        return Err(format!("has no interface {filter}, only {}{setting}", known.join(", ")));
    }
    Ok(chosen.iter().take(config.rails.max(1)).map(|&index| infos[index].clone()).collect())
}

/// Why the user's lists rule a provider out, if they do.
fn forbidden(config: &Config, provider: &str) -> Option<String> {
    let include = &config.provider_include;
    if place_in(&config.provider_exclude, provider).is_some() {
        Some("in the exclude list".into())
    } else if !include.is_empty() && place_in(include, provider).is_none() {
        Some("not in the include list".into())
    } else {
        None
    }
}

/// Finds the demand that a provider fails, by asking for less and less.
fn why_absent(library: &'static Library, built_in: &[String], provider: &str) -> String {
    let meets = |demands| {
        let found = Info::query(library, Some(provider), demands);
        found.iter().any(|info| names_it(provider, &info.provider()))
    };
    if !provider.split(';').all(|layer| place_in(built_in, layer).is_some()) {
        format!("not offered by {}", library.path.display())
    } else if !meets(Demands::Nothing) {
        "finds no device on this host".into()
    } else if meets(demands(MrMode::Auto)) {
        "has no basic registration mode".into()
    } else {
        "has no reliable messages and RDMA in a mode that this transport obeys".into()
    }
}

/// Whether it is a utility provider, which only runs on top of others.
fn is_layer(provider: &str) -> bool {
    provider.starts_with("ofi_") || provider.starts_with("off_")
}

fn place_in(list: &[String], provider: &str) -> Option<usize> {
    list.iter().position(|entry| names_it(entry, provider))
}

/// Whether a list's entry names a provider, whole or by one of its layers.
fn names_it(entry: &str, provider: &str) -> bool {
    provider.split(';').chain([provider]).any(|name| name.eq_ignore_ascii_case(entry))
}
