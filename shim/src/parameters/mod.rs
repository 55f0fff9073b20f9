//! The table of MCA parameters. `ompi_info` and `docs/parameters.md` both come from it.

#![forbid(unsafe_code)]

pub mod kind;

use std::path::PathBuf;

use kind::{
    Alignment, Directory, Flag, Interfaces, Kind, Names, Number, OneOf, SizeRanges, SomeOf,
};
use osc_rdma::{RdmaSizes, Sizes};

/// One row of the table.
pub struct Parameter {
    /// Its name after `osc_rsrdma_`.
    pub name: &'static str,
    pub default: &'static str,
    pub accepts: String,
    pub help: &'static str,
    /// The stock parameters whose settings hold while this one is not set.
    pub stock: &'static [&'static str],
}

/// A value that somebody has set, and the full name that they set it by.
pub struct Setting {
    pub name: String,
    pub text: String,
}

macro_rules! parameters {
    ($($(#[doc = $help:literal])+
       $name:ident: $type:ty = $default:literal, $kind:expr $(, or $($stock:literal)|+)?;)*) => {
        /// The value of every parameter.
        pub struct Settings {
            $($(#[doc = $help])+ pub $name: $type,)*
            /// What is wrong with each bad setting. Its parameter has the default.
            pub faults: Vec<String>,
        }

        const NAMES: &[&str] = &[$(stringify!($name)),*];

        impl Settings {
            /// Asks `setting` about every parameter, in the order of the table.
            pub fn read(mut setting: impl FnMut(&Parameter) -> Option<Setting>) -> Self {
                let mut faults = Vec::new();
                Self {
                    $($name: {
                        let parameter = Parameter {
                            name: stringify!($name),
                            default: $default,
                            accepts: $kind.accepts(),
                            help: concat!($($help),+).trim(),
                            stock: &[$($($stock),+)?],
                        };
                        parameter.value(&$kind, setting(&parameter), &mut faults)
                    },)*
                    faults,
                }
            }
        }
    };
}

parameters! {
    /// The transports to use. With ofi alone, peers on the same host go through libfabric too.
    /// All ranks must agree.
    btls: Vec<&'static str> = "sm,ofi", SomeOf(&["sm", "ofi"]);
    /// The rank among the osc components, of which the stock ones reach 101. At 0, rsrdma serves only
    /// jobs whose parameter osc names it, and then comes first.
    priority: usize = "0", Number(0..=1000);
    /// Logs to stderr: 1 for each window's paths and the reasons, 2 for details, 3 for everything.
    verbose: usize = "0", Number(0..=100);
    /// Makes each rank print its operations, bytes and waits at the end, with advice.
    report: bool = "false", Flag;
    /// Serves peers from a thread that sleeps, while the application computes outside MPI.
    helper_thread: bool = "true", Flag;
    /// The most workers that a threaded program's windows are spread over, so that threads on different
    /// windows share no lock. Each has its own endpoints, context of the NIC and progress threads.
    workers: usize = "4", Number(1..=64);
    /// Carries out erroneous calls that stock Open MPI accepts. It relaxes no range check, and changes the
    /// result of no call that would pass without it.
    lenient: bool = "false", Flag;
    /// A wait that lasts this long says once what it waits for.
    stall_seconds: usize = "60", Number(1..=1 << 30);
    /// Makes such a wait fail instead.
    stall_is_error: bool = "false", Flag;

    /// Records a profile in this directory, as `rsrdma exec --profile` does.
    profile: Option<PathBuf> = "", Directory;

    /// Serves MPI_Alloc_mem from memory that the ranks of a host can map, which makes windows on it as
    /// fast as allocated ones.
    shareable_alloc: bool = "true", Flag;
    /// Keeps shared memory in unnamed files of this directory, and not in anonymous memory.
    backing_directory: Option<PathBuf> = "", Directory, or "osc_rdma_backing_directory";
    /// Copies bulk data to and from private memory by cross-memory attach, where that is allowed.
    sm_cma: bool = "true", Flag;

    /// Serves GPU memory. Off saves a process that uses CUDA a look-up for each buffer.
    cuda: bool = "true", Flag;
    /// Lets the ranks of a host map each other's GPU memory.
    cuda_ipc: bool = "true", Flag;
    /// Copies between GPU and host without kernels, which is faster where ranks share a GPU without MPS. It has no effect once kernels or streams start operations.
    cuda_copy_engines: bool = "false", Flag;
    /// How kernels reach their targets: by loads and stores where they can, only so, or only through a host thread.
    gpu_backend: &'static str = "auto", OneOf(&["auto", "direct", "proxy"]);

    /// The only libfabric providers to use, best first.
    ofi_provider_include: Vec<String> = "", Names,
        or "btl_ofi_provider_include" | "opal_common_ofi_provider_include";
    /// Libfabric providers never to use.
    ofi_provider_exclude: Vec<String> = "", Names,
        or "btl_ofi_provider_exclude" | "opal_common_ofi_provider_exclude";
    /// The only network interfaces to use, best first, by libfabric's domain names or by subnet.
    ofi_interface: Vec<String> = "", Names;
    /// The only interfaces for providers that run over IP, by name or subnet, if ofi_interface is not set.
    ofi_tcp_if_include: Vec<String> = "", Interfaces, or "btl_tcp_if_include";
    /// The interfaces that such providers must not use, if neither of those is set.
    ofi_tcp_if_exclude: Vec<String> = "", Interfaces, or "btl_tcp_if_exclude";
    /// The most interfaces to stripe large transfers over.
    ofi_rails: usize = "1", Number(1..=4);
    /// How memory is registered: as the provider asks, or with virtual addresses and the provider's
    /// own keys. All ranks must agree.
    ofi_mr_mode: &'static str = "auto", OneOf(&["auto", "basic"]);
    /// The most operations to hand to one interface at a time. 0 is the provider's own limit.
    ofi_queue_size: usize = "0", Number(0..=1 << 20);
    /// Whether puts and gets go by RDMA as if the NIC needed no CPU at the target. With auto, only where
    /// that is so. All ranks must agree.
    ofi_offload: &'static str = "auto", OneOf(&["auto", "on", "off"]);

    /// The puts to a neighbour's private memory that go by cross-memory attach, and not as messages.
    sm_rdma_put: Option<Sizes> = "auto", SizeRanges;
    /// The same for gets.
    sm_rdma_get: Option<Sizes> = "auto", SizeRanges;
    /// The same for puts on dynamic windows.
    sm_rdma_dynamic_put: Option<Sizes> = "auto", SizeRanges;
    /// The same for gets on dynamic windows.
    sm_rdma_dynamic_get: Option<Sizes> = "auto", SizeRanges;
    /// The puts and gets that go so to a neighbour that computes, even beyond the first 8 since a flush.
    sm_rdma_bypass: Option<Sizes> = "auto", SizeRanges;
    /// The contiguous puts through libfabric that go by RDMA, and not as messages.
    ofi_rdma_put: Option<Sizes> = "auto", SizeRanges;
    /// The same for gets.
    ofi_rdma_get: Option<Sizes> = "auto", SizeRanges;
    /// The same for puts on dynamic windows, which only a NIC carries by RDMA.
    ofi_rdma_dynamic_put: Option<Sizes> = "auto", SizeRanges;
    /// The same for gets on dynamic windows, which only a NIC carries by RDMA.
    ofi_rdma_dynamic_get: Option<Sizes> = "auto", SizeRanges;
    /// The noncontiguous puts and gets that go by a NIC's RDMA, by the mean length of their blocks at the target.
    ofi_rdma_blocks: Option<Sizes> = "auto", SizeRanges;

    /// The default of the info key no_locks: a promise to use no passive target epoch.
    no_locks: bool = "false", Flag, or "osc_rdma_no_locks";
    /// The default of the info key acc_single_intrinsic: a promise that every accumulate is of one
    /// predefined element, which lets the network apply it.
    acc_single_intrinsic: bool = "false", Flag, or "osc_rdma_acc_single_intrinsic";
    /// Allows the network's atomic operations in windows with that promise.
    acc_use_amo: bool = "true", Flag, or "osc_rdma_acc_use_amo";
    /// The most regions that one dynamic window may have attached. 0 is no limit.
    max_attach: usize = "0", Number(0..=1 << 32), or "osc_rdma_max_attach";
    /// The default of the info key mpi_minimum_memory_alignment, for allocated and shared windows.
    minimum_memory_alignment: usize = "64", Alignment, or "osc_rdma_minimum_memory_alignment";
}

impl Parameter {
    fn value<K: Kind>(&self, kind: &K, set: Option<Setting>, faults: &mut Vec<String>) -> K::Value {
        if let Some(Setting { name, text }) = set.filter(|set| !set.text.trim().is_empty()) {
            match kind.parse(text.trim()) {
                Some(value) => return value,
                None => faults.push(format!("{name} is {text:?}, but it takes {}", self.accepts)),
            }
        }
        kind.parse(self.default).expect("every default is valid")
    }
}

impl Settings {
    /// When to use RDMA, by transport.
    pub fn rdma_sizes(&self) -> Vec<(&'static str, RdmaSizes)> {
        let sm = RdmaSizes {
            contiguous: [self.sm_rdma_put, self.sm_rdma_get],
            dynamic: [self.sm_rdma_dynamic_put, self.sm_rdma_dynamic_get],
            blocks: None,
            bypass: self.sm_rdma_bypass,
        };
        let ofi = RdmaSizes {
            contiguous: [self.ofi_rdma_put, self.ofi_rdma_get],
            dynamic: [self.ofi_rdma_dynamic_put, self.ofi_rdma_dynamic_get],
            blocks: self.ofi_rdma_blocks,
            bypass: None,
        };
        vec![("sm", sm), ("ofi", ofi)]
    }

    /// The settings that the ranks of a window must share, each in one spelling.
    pub fn agreed(&self) -> Vec<(String, String)> {
        vec![
            ("osc_rsrdma_btls".into(), self.btls.join(",")),
            ("osc_rsrdma_ofi_mr_mode".into(), self.ofi_mr_mode.into()),
            ("osc_rsrdma_ofi_offload".into(), self.ofi_offload.into()),
        ]
    }
}

/// The parameter whose name is nearest to `name`, unless `name` is a parameter's.
pub fn correction(name: &str) -> Option<&'static str> {
    let typed = name.to_lowercase();
    let likeness = |known: &str| strsim::sorensen_dice(&typed, known);
    let nearest = NAMES.iter().copied().max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
    nearest.filter(|_| !NAMES.contains(&name))
}

#[cfg(test)]
mod tests {
    use std::{env, fmt::Write, fs};

    use super::*;

    #[test]
    fn a_misspelt_name_gets_the_nearest_one() {
        for (typed, meant) in [
            ("verbos", "verbose"),
            ("VERBOSE", "verbose"),
            ("btl", "btls"),
            ("provider_include", "ofi_provider_include"),
            ("ofi_provider_exlcude", "ofi_provider_exclude"),
            ("rails", "ofi_rails"),
            ("progress_thread", "helper_thread"),
        ] {
            assert_eq!(correction(typed), Some(meant), "{typed}");
        }
        assert_eq!(correction("verbose"), None);
    }

    #[test]
    fn a_bad_setting_is_named_with_what_it_takes() {
        let settings = Settings::read(|parameter| {
            let text = match parameter.name {
                "max_attach" => " 64k ",
                "ofi_mr_mode" => "scalable",
                _ => return None,
            };
            Some(Setting { name: format!("osc_rsrdma_{}", parameter.name), text: text.into() })
        });
        assert_eq!((settings.max_attach, settings.ofi_mr_mode), (65536, "auto"));
        let fault = r#"osc_rsrdma_ofi_mr_mode is "scalable", but it takes auto or basic"#;
        assert_eq!(settings.faults, [fault]);
    }

    #[test]
    fn the_manual_has_the_current_table() {
        const HEAD: &str = "| `osc_rsrdma_` | Default | Takes | Meaning |\n|---|---|---|---|\n";
        let mut rows = String::new();
        Settings::read(|Parameter { name, default, accepts, help, stock }| {
            let default = if default.is_empty() { "none".into() } else { format!("`{default}`") };
            let stock = match stock.join("` or `") {
                none if none.is_empty() => none,
                names => format!(" Unless set, it follows `{names}`."),
            };
            writeln!(rows, "| `{name}` | {default} | {accepts} | {help}{stock} |").unwrap();
            None
        });
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/parameters.md");
        let page = fs::read_to_string(path).unwrap();
        let (before, rest) = page.split_once(HEAD).unwrap();
        let current = format!("{before}{HEAD}{rows}\n{}", rest.split_once("\n\n").unwrap().1);
        if env::var_os("UPDATE_DOCS").is_some() {
            fs::write(path, &current).unwrap();
        } else {
            assert!(
                page == current,
                "docs/parameters.md is stale: run this test with UPDATE_DOCS=1"
            );
        }
    }
}
