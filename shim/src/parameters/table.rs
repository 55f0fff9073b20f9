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
        /// Logs to stderr: 1 for paths and errors, 2 for details, 3 for everything.
        verbose: usize = "0", Number(0..=100);
        /// Prints each rank's counts at the end, with advice.
        report: bool = "false", Flag;
        /// Records a profile there.
        profile: Option<PathBuf> = "", Directory;
        /// Says if rank 0 made no window. `rsrdma exec` turns it on.
        warn_unused: bool = "false", Flag;
        /// Carries out erroneous calls that stock MPIs accept. It relaxes no range check, and changes no other call.
        lenient: bool = "false", Flag;
        /// A wait this long says what it waits for.
        stall_seconds: usize = "60", Number(1..=1 << 30);
        /// Makes such a wait fail instead.
        stall_is_error: bool = "false", Flag;
        /// The default of that info key.
        no_locks: bool = "false", Flag;
        /// The default of that info key.
        acc_single_intrinsic: bool = "false", Flag;
        /// The most regions in a dynamic window. 0 is no limit.
        max_attach: usize = "0", Number(0..=1 << 32);
        /// The default of the info key mpi_minimum_memory_alignment.
        minimum_memory_alignment: usize = "64", Alignment;
    }

    "Sites" {
        /// The rank among osc components; stock ones reach 101. At 0, rsrdma serves only jobs whose osc names it, and
        /// then comes first.
        priority: usize = "0", Number(0..=1000);
        /// Keeps shared memory in unnamed files there.
        backing_directory: Option<PathBuf> = "", Directory;
        /// The only providers to use, best first.
        ofi_provider_include: Vec<String> = "", Names;
        /// Providers never to use.
        ofi_provider_exclude: Vec<String> = "", Names;
        /// The only libfabric domains or subnets to use, best first.
        ofi_interface: Vec<String> = "", Names;
        /// Without that, the only interfaces for providers over IP.
        ofi_tcp_if_include: Vec<String> = "", Interfaces;
        /// Without either, the interfaces that they must not use.
        ofi_tcp_if_exclude: Vec<String> = "", Interfaces;
        /// The most interfaces to stripe large transfers over.
        ofi_rails: usize = "1", Number(1..=4);
        /// The most operations under way on an interface. 0 is the provider's limit.
        ofi_queue_size: usize = "0", Number(0..=1 << 20);
    }

    "Tuning" {
        /// Serves peers while the application computes. The preloaded library always does.
        helper_thread: bool = "true", Flag;
        /// The most workers for a threaded program's windows. Each has its own lock, NIC context and progress threads.
        workers: usize = "4", Number(1..=64);
        /// Serves MPI_Alloc_mem from memory that neighbours can map.
        shareable_alloc: bool = "true", Flag;
        /// Copies bulk data by cross-memory attach.
        sm_cma: bool = "true", Flag;
        /// Serves GPU memory, at a look-up for each buffer once CUDA runs.
        cuda: bool = "true", Flag;
        /// Whether a NIC is given GPU memory. With force, even if its provider calls CUDA, which can deadlock.
        gpu_direct: &'static str = "auto", OneOf(&["auto", "force", "off"]);
        /// Keeps a GPU buffer registered for up to 50 ms after its last transfer.
        gpu_direct_reuse: bool = "true", Flag;
        /// Copies between GPU and host without kernels, until kernels or streams start operations.
        cuda_copy_engines: bool = "false", Flag;
        /// Allows the network's atomics under acc_single_intrinsic.
        acc_use_amo: bool = "true", Flag;
        /// The puts that go by cross-memory attach.
        sm_rdma_put: Option<Sizes> = "auto", SizeRanges;
        /// The same for gets.
        sm_rdma_get: Option<Sizes> = "auto", SizeRanges;
        /// The same for dynamic windows' puts.
        sm_rdma_dynamic_put: Option<Sizes> = "auto", SizeRanges;
        /// The same for their gets.
        sm_rdma_dynamic_get: Option<Sizes> = "auto", SizeRanges;
        /// The same for a computing neighbour, beyond the first 8 since a flush.
        sm_rdma_bypass: Option<Sizes> = "auto", SizeRanges;
        /// The contiguous puts that go by libfabric's RDMA.
        ofi_rdma_put: Option<Sizes> = "auto", SizeRanges;
        /// The same for gets.
        ofi_rdma_get: Option<Sizes> = "auto", SizeRanges;
        /// The same for dynamic windows' puts, on a NIC.
        ofi_rdma_dynamic_put: Option<Sizes> = "auto", SizeRanges;
        /// The same for their gets.
        ofi_rdma_dynamic_get: Option<Sizes> = "auto", SizeRanges;
        /// The same for noncontiguous ones on a NIC, by their mean block at the target.
        ofi_rdma_blocks: Option<Sizes> = "auto", SizeRanges;
    }

    "Testing" {
        /// The transports. With ofi alone, neighbours use libfabric too. All ranks must agree.
        btls: Vec<&'static str> = "sm,ofi", SomeOf(&["sm", "ofi"]);
        /// Lets neighbours map each other's GPU memory.
        cuda_ipc: bool = "true", Flag;
        /// Whether kernels reach targets by loads and stores, or through a host thread.
        gpu_backend: &'static str = "auto", OneOf(&["auto", "direct", "proxy"]);
        /// With basic, registration follows a NIC's rules on any provider. All ranks must agree.
        ofi_mr_mode: &'static str = "auto", OneOf(&["auto", "basic"]);
        /// Whether the provider counts as a NIC that needs no CPU at the target. All ranks must agree.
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
