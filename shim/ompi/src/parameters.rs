//! The parameters as MCA variables.

use rsrdma_shim::parameters::{Parameter, Setting};

use crate::{abi::Header, library::OpenMpi};

/// The stock parameters whose settings hold while one of ours is not set.
const STOCK: &[(&str, &[&str])] = &[
    ("backing_directory", &["osc_rdma_backing_directory"]),
    ("ofi_provider_include", &["btl_ofi_provider_include", "opal_common_ofi_provider_include"]),
    ("ofi_provider_exclude", &["btl_ofi_provider_exclude", "opal_common_ofi_provider_exclude"]),
    ("ofi_tcp_if_include", &["btl_tcp_if_include"]),
    ("ofi_tcp_if_exclude", &["btl_tcp_if_exclude"]),
    ("no_locks", &["osc_rdma_no_locks"]),
    ("acc_single_intrinsic", &["osc_rdma_acc_single_intrinsic"]),
    ("acc_use_amo", &["osc_rdma_acc_use_amo"]),
    ("max_attach", &["osc_rdma_max_attach"]),
    ("minimum_memory_alignment", &["osc_rdma_minimum_memory_alignment"]),
];

/// Declares a parameter, and returns its setting.
///
/// # Safety
/// As for [`OpenMpi::declare_parameter`].
pub unsafe fn declare(
    library: &OpenMpi,
    header: *const Header,
    parameter: &Parameter,
) -> Option<Setting> {
    let Parameter { name, default, accepts, help, .. } = parameter;
    let stock = STOCK.iter().find(|(ours, _)| ours == name).map_or(&[][..], |&(_, stock)| stock);
    let mut help = format!("{help} It takes {accepts}.");
    if !stock.is_empty() {
        help += &format!(" Unless set, it follows {}.", stock.join(" or "));
    }
    // SAFETY: the caller's promise.
    match unsafe { library.declare_parameter(header, name, &help, default) } {
        Some(text) => Some(Setting { name: format!("osc_rsrdma_{name}"), text }),
        None => stock.iter().find_map(|&name| {
            Some(Setting { name: name.into(), text: library.foreign_parameter(name)? })
        }),
    }
}
