//! The table of parameters. `docs/parameters.md` comes from it.

use std::path::PathBuf;

use super::kind::{
    Alignment, Directory, Flag, Interfaces, Kind, Names, Number, OneOf, SizeRanges, SomeOf,
};
use osc_rdma::{RdmaSizes, Sizes};

/// One row of the table.
pub struct Parameter {
    /// Its name after `RSRDMA_` or `osc_rsrdma_`, in lower case.
    pub name: &'static str,
    /// Who would set it.
    pub audience: &'static str,
    /// The text of its default.
    pub default: &'static str,
    /// The end of "it takes ...".
    pub accepts: String,
    /// What it does.
    pub help: &'static str,
}

/// A value that somebody has set.
pub struct Setting {
    /// The full name that they set it by.
    pub name: String,
    /// The value.
    pub text: String,
}

macro_rules! parameters {
    ($($audience:literal {
        $($(#[doc = $help:literal])+ $name:ident: $type:ty = $default:literal, $kind:expr;)*
    })*) => {
        /// The value of every parameter.
        pub struct Settings {
            $($($(#[doc = $help])+ pub $name: $type,)*)*
            /// What is wrong with each bad setting. Its parameter has the default.
            pub faults: Vec<String>,
        }

        const NAMES: &[&str] = &[$($(stringify!($name),)*)*];

        impl Settings {
            /// Asks `setting` about every parameter, in the order of the table.
            pub fn read(mut setting: impl FnMut(&Parameter) -> Option<Setting>) -> Self {
                let mut faults = Vec::new();
                Self {
                    $($($name: {
                        let parameter = Parameter {
                            name: stringify!($name),
                            audience: $audience,
                            default: $default,
                            accepts: $kind.accepts(),
                            help: concat!($($help),+).trim(),
                        };
                        parameter.value(&$kind, setting(&parameter), &mut faults)
                    },)*)*
                    faults,
                }
            }
        }
    };
}

parameters! {
    "Users" {
        /// Logs to stderr: 1 for each window's paths and the reasons, 2 for details, 3 for everything.
        verbose: usize = "0", Number(0..=100);
        /// Makes each rank print its operations, bytes and waits at the end, with advice.
        report: bool = "false", Flag;
        /// Records a profile in this directory, as `rsrdma exec --profile` does.
        profile: Option<PathBuf> = "", Directory;
        /// Makes rank 0 say so if it ends without having made a window. `rsrdma exec` turns it on.
        warn_unused: bool = "false", Flag;
        /// Carries out erroneous calls that stock MPI libraries accept. It relaxes no range check, and changes the
        /// result of no call that would pass without it.
        lenient: bool = "false", Flag;
        /// A wait that lasts this long says once what it waits for.
        stall_seconds: usize = "60", Number(1..=1 << 30);
        /// Makes such a wait fail instead.
        stall_is_error: bool = "false", Flag;
        /// The default of the info key no_locks: a promise to use no passive target epoch.
        no_locks: bool = "false", Flag;
        /// The default of the info key acc_single_intrinsic: a promise that every accumulate is of one
        /// predefined element, which lets the network apply it.
        acc_single_intrinsic: bool = "false", Flag;
        /// The most regions that one dynamic window may have attached. 0 is no limit.
        max_attach: usize = "0", Number(0..=1 << 32);
        /// The default of the info key mpi_minimum_memory_alignment, for allocated and shared windows.
        minimum_memory_alignment: usize = "64", Alignment;
    }

    "Sites" {
        /// The rank among the osc components, of which the stock ones reach 101. At 0, rsrdma serves only
        /// jobs whose parameter osc names it, and then comes first.
        priority: usize = "0", Number(0..=1000);
        /// Keeps shared memory in unnamed files of this directory, and not in anonymous memory.
        backing_directory: Option<PathBuf> = "", Directory;
        /// The only libfabric providers to use, best first.
        ofi_provider_include: Vec<String> = "", Names;
        /// Libfabric providers never to use.
        ofi_provider_exclude: Vec<String> = "", Names;
        /// The only network interfaces to use, best first, by libfabric's domain names or by subnet.
        ofi_interface: Vec<String> = "", Names;
        /// The only interfaces for providers that run over IP, by name or subnet, if ofi_interface is not set.
        ofi_tcp_if_include: Vec<String> = "", Interfaces;
        /// The interfaces that such providers must not use, if neither of those is set.
        ofi_tcp_if_exclude: Vec<String> = "", Interfaces;
        /// The most interfaces to stripe large transfers over.
        ofi_rails: usize = "1", Number(1..=4);
        /// The most operations to hand to one interface at a time. 0 is the provider's own limit.
        ofi_queue_size: usize = "0", Number(0..=1 << 20);
    }

    "Tuning" {
        /// Serves peers from a thread that sleeps, while the application computes outside MPI. The preloaded
        /// library always has it.
        helper_thread: bool = "true", Flag;
        /// The most workers that a threaded program's windows are spread over, so that threads on different
        /// windows share no lock. Each has its own endpoints, context of the NIC and progress threads.
        workers: usize = "4", Number(1..=64);
        /// Serves MPI_Alloc_mem from memory that the ranks of a host can map, which makes windows on it as
        /// fast as allocated ones.
        shareable_alloc: bool = "true", Flag;
        /// Copies bulk data to and from private memory by cross-memory attach, where that is allowed.
        sm_cma: bool = "true", Flag;
        /// Serves GPU memory. Off saves a process that uses CUDA a look-up for each buffer.
        cuda: bool = "true", Flag;
        /// Copies between GPU and host without kernels, which is faster where ranks share a GPU without MPS. It has no effect once kernels or streams start operations.
        cuda_copy_engines: bool = "false", Flag;
        /// Allows the network's atomic operations in windows with that promise.
        acc_use_amo: bool = "true", Flag;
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
        /// The same for gets on dynamic windows.
        ofi_rdma_dynamic_get: Option<Sizes> = "auto", SizeRanges;
        /// The noncontiguous puts and gets that go by a NIC's RDMA, by the mean length of their blocks at the target.
        ofi_rdma_blocks: Option<Sizes> = "auto", SizeRanges;
    }

    "Testing" {
        /// The transports to use. With ofi alone, peers on the same host go through libfabric too.
        /// All ranks must agree.
        btls: Vec<&'static str> = "sm,ofi", SomeOf(&["sm", "ofi"]);
        /// Lets the ranks of a host map each other's GPU memory.
        cuda_ipc: bool = "true", Flag;
        /// How kernels reach their targets: by loads and stores where they can, only so, or only through a host thread.
        gpu_backend: &'static str = "auto", OneOf(&["auto", "direct", "proxy"]);
        /// How memory is registered: as the provider asks, or with virtual addresses and the provider's
        /// own keys. All ranks must agree.
        ofi_mr_mode: &'static str = "auto", OneOf(&["auto", "basic"]);
        /// Whether puts and gets go by RDMA as if the NIC needed no CPU at the target. With auto, only where
        /// that is so. All ranks must agree.
        ofi_offload: &'static str = "auto", OneOf(&["auto", "on", "off"]);
    }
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
            ("RSRDMA_BTLS".into(), self.btls.join(",")),
            ("RSRDMA_OFI_MR_MODE".into(), self.ofi_mr_mode.into()),
            ("RSRDMA_OFI_OFFLOAD".into(), self.ofi_offload.into()),
        ]
    }
}

/// What is wrong with a parameter's name or with the text for it, if anything is.
pub fn fault(name: &str, text: &str) -> Option<String> {
    if !NAMES.contains(&name) {
        return Some(format!("there is no parameter {name}; did you mean {}?", nearest(name).0));
    }
    let setting = || Setting { name: name.into(), text: text.into() };
    Settings::read(|parameter| (parameter.name == name).then(setting)).faults.pop()
}

/// The parameter whose name is nearest to `typed`, and how alike the two are, from 0 to 1.
pub(super) fn nearest(typed: &str) -> (&'static str, f64) {
    let typed = typed.to_lowercase();
    let likenesses = NAMES.iter().map(|&name| (name, strsim::sorensen_dice(&typed, name)));
    likenesses.max_by(|a, b| a.1.total_cmp(&b.1)).expect("there are parameters")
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
            assert_eq!(nearest(typed).0, meant, "{typed}");
        }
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
        let (mut tables, mut latest) = (String::new(), "");
        Settings::read(|Parameter { name, audience, default, accepts, help }| {
            if std::mem::replace(&mut latest, audience) != *audience {
                write!(
                    tables,
                    "\n### {audience}\n\n| Name | Default | Takes | Meaning |\n|---|---|---|---|\n"
                )
                .unwrap();
            }
            // The ranges of sizes are explained once.
            let accepts = if accepts.starts_with("auto, none, all") { "sizes" } else { accepts };
            let default = if default.is_empty() { "none".into() } else { format!("`{default}`") };
            writeln!(tables, "| `{name}` | {default} | {accepts} | {help} |").unwrap();
            None
        });
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/parameters.md");
        let page = fs::read_to_string(path).unwrap();
        let (before, rest) = page.split_once("\n### Users\n").unwrap();
        let current = format!("{before}{tables}\n## {}", rest.split_once("\n## ").unwrap().1);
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
