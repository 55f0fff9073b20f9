//! When a window uses a BTL's RDMA: as its hints say, or else the parameters, or else the BTL.

use crate::{
    btl::Reach,
    drivers::Candidate,
    peers::RdmaRules,
    platform::Config,
    sizes::Sizes,
    window::options::{Flavor, Hints, Preference},
    worker::interface::Interface,
};

/// A NIC takes about as long for each block as a CPU takes to pack and unpack so many bytes.
const LONG_BLOCKS: Sizes = Sizes::starting_at(512);

/// From this size on, a system call for each operation beats waking the target for all of them.
const WORTH_A_CALL: Sizes = Sizes::starting_at(16 << 10);

/// `None` if the BTL has no RDMA.
pub(super) fn choose(
    config: &Config,
    (flavor, hints): (Flavor, Hints),
    driver: &Candidate,
    interface: &mut Interface,
) -> Option<RdmaRules> {
    let threshold =
        Some(interface.capabilities.rdma_threshold).filter(|&size| size < usize::MAX)?;
    let is_offloaded = interface.offload.is_some() && driver.reach == Reach::Anywhere;
    let takes_device_buffers = is_offloaded && interface.btl.device_rdma().is_ok();
    let all_by_rdma = RdmaRules {
        is_offloaded,
        takes_device_buffers,
        races_messages: false,
        put: Sizes::ALL,
        get: Sizes::ALL,
        blocks: Sizes::ALL,
        bypass: Sizes::ALL,
    };
    if let Some(preference) = hints.preference {
        return (preference == Preference::Rdma).then_some(all_by_rdma);
    }
    let wanted = config.rdma_sizes.iter().find(|(btl, _)| *btl == driver.name);
    let wanted = wanted.map(|&(_, sizes)| sizes).unwrap_or_default();
    let (contiguous, thresholds) = match (flavor, driver.reach) {
        (Flavor::Dynamic, _) => (wanted.dynamic, [threshold; 2]),
        (_, Reach::Host) => (wanted.contiguous, [threshold; 2]),
        (_, Reach::Anywhere) => {
            (wanted.contiguous, [threshold, interface.capabilities.read_threshold])
        }
    };
    let usual = |least| if is_offloaded { Sizes::ALL } else { Sizes::starting_at(least) };
    let [put, get] = [0, 1].map(|kind| contiguous[kind].unwrap_or_else(|| usual(thresholds[kind])));
    let (blocks, bypass) =
        (wanted.blocks.unwrap_or(LONG_BLOCKS), wanted.bypass.unwrap_or(WORTH_A_CALL));
    // Such a copy waits for its target, which may be computing.
    let races_messages =
        driver.reach == Reach::Host && contiguous == [None; 2] && config.helper_thread;
    Some(RdmaRules { races_messages, put, get, blocks, bypass, ..all_by_rdma })
}
