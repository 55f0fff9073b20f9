//! The suite that every BTL must pass.

use btl_ofi::{Config, MrMode, OfiDriver};
use osc_rdma::btl::Driver;
use osc_testkit::{Equipment, Subject, conformance};

use crate::{
    shm_apart::Apart,
    support::{config, plain_tcp},
};

const ROOMY: Option<usize> = None;
const TINY: Option<usize> = Some(1);

fn on(provider: &str, mr_mode: MrMode, queue_size: Option<usize>) -> impl Subject {
    with(Config { queue_size, ..config(provider, mr_mode) })
}

/// As if the provider were a NIC.
fn offloaded(provider: &str, mr_mode: MrMode) -> impl Subject {
    with(Config { offload: Some(true), ..config(provider, mr_mode) })
}

fn with(config: Config) -> impl Subject {
    let provider = config.provider_include[0].as_str();
    let has_atomics = ![plain_tcp(), "verbs;ofi_rxm"].contains(&provider);
    move |_rank: usize| {
        let driver = OfiDriver::new(config.clone());
        let is_shm = config.provider_include == ["shm"];
        let driver: Box<dyn Driver> =
            if is_shm { Box::new(Apart(driver)) } else { Box::new(driver) };
        Equipment { drivers: vec![driver], shared_memory: None, has_transfers: true, has_atomics }
    }
}

conformance!(tcp, on(plain_tcp(), MrMode::Auto, ROOMY));
conformance!(tcp_basic_tiny, on(plain_tcp(), MrMode::Basic, TINY));
conformance!(tcp_offloaded, offloaded(plain_tcp(), MrMode::Auto));
conformance!(tcp_rxm_basic, on("tcp;ofi_rxm", MrMode::Basic, ROOMY));
conformance!(sockets, on("sockets", MrMode::Auto, ROOMY));
conformance!(shm, on("shm", MrMode::Auto, ROOMY));

conformance!(
    #[ignore = "make test-fabrics"]
    tcp_basic,
    on(plain_tcp(), MrMode::Basic, ROOMY)
);
conformance!(
    #[ignore = "make test-fabrics"]
    tcp_rxm,
    on("tcp;ofi_rxm", MrMode::Auto, ROOMY)
);
conformance!(
    #[ignore = "make test-fabrics"]
    tcp_rxm_tiny,
    on("tcp;ofi_rxm", MrMode::Auto, TINY)
);
conformance!(
    #[ignore = "make test-fabrics"]
    sockets_basic_tiny,
    on("sockets", MrMode::Basic, TINY)
);
conformance!(
    #[ignore = "make test-fabrics"]
    shm_basic_tiny,
    on("shm", MrMode::Basic, TINY)
);

conformance!(
    #[ignore = "make test-fabrics"]
    tcp_rxm_basic_offloaded,
    offloaded("tcp;ofi_rxm", MrMode::Basic)
);

conformance!(
    #[ignore = "make test-verbs"]
    verbs,
    on("verbs;ofi_rxm", MrMode::Auto, ROOMY)
);
