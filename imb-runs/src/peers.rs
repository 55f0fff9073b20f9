//! Who is compared: the MPIs, and the settings that each is launched with.

/// An MPI implementation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Library {
    OpenMpi4,
    OpenMpi5,
    Mpich,
    IntelMpi,
}

/// A binary interface. One build of a program runs on every library that has it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Abi {
    OpenMpi,
    Mpich,
}

impl Library {
    pub const ALL: [Self; 4] = [Self::OpenMpi4, Self::OpenMpi5, Self::Mpich, Self::IntelMpi];

    pub fn abi(self) -> Abi {
        match self {
            Self::OpenMpi4 | Self::OpenMpi5 => Abi::OpenMpi,
            Self::Mpich | Self::IntelMpi => Abi::Mpich,
        }
    }

    pub fn title(self) -> &'static str {
        match self {
            Self::OpenMpi4 => "Open MPI 4.1",
            Self::OpenMpi5 => "Open MPI 5.0",
            Self::Mpich => "MPICH",
            Self::IntelMpi => "Intel MPI",
        }
    }
}

/// A library and one way to launch it.
pub struct Peer {
    pub name: &'static str,
    pub library: Library,
    pub mca: &'static [(&'static str, &'static str)],
    pub environment: &'static [(&'static str, &'static str)],
    /// Whether it can make a window across hosts over TCP.
    pub crosses_hosts: bool,
}

/// The name of the peer that runs our component.
pub const OURS: &str = "rsrdma";

/// The names of the peers that run our preloaded library.
pub const PRELOADED: [&str; 2] = ["rsrdma-mpich", "rsrdma-intel-mpi"];

/// Whether the peer of this name runs under plain `rsrdma exec`.
pub fn is_ours(name: &str) -> bool {
    name == OURS || PRELOADED.contains(&name)
}

/// The name of the peer that runs our component under `rsrdma exec --share-heap`.
pub const SHARE_HEAP: &str = "share-heap";

/// The name of the peer that differs from ours only in its one-sided component.
pub const STOCK: &str = "openmpi5";

pub const fn peer(name: &'static str, library: Library) -> Peer {
    Peer { name, library, mca: &[], environment: &[], crosses_hosts: true }
}

pub const OB1: (&str, &str) = ("pml", "ob1");
const SM_AND_TCP: (&str, &str) = ("btl", "self,sm,tcp");
const RXM: &str = "tcp;ofi_rxm";
const UCX: &[(&str, &str)] = &[
    ("pml", "ucx"),
    ("osc", "ucx"),
    ("opal_common_ucx_tls", "any"),
    ("opal_common_ucx_devices", "any"),
];

const MPICH_OFI: &[(&str, &str)] = &[("MPIR_CVAR_CH4_NETMOD", "ofi"), ("FI_PROVIDER", "tcp")];
const INTEL_TCP: &[(&str, &str)] = &[("FI_PROVIDER", "tcp"), ("I_MPI_PIN", "off")];

pub const PEERS: &[Peer] = &[
    Peer { mca: &[OB1, SM_AND_TCP], ..peer(OURS, Library::OpenMpi5) },
    // On UCX over TCP, MPICH's own `MPI_Finalize` sometimes hangs. On `sockets`, a rank's last message may stay unsent.
    Peer { environment: MPICH_OFI, ..peer(PRELOADED[0], Library::Mpich) },
    Peer {
        environment: &[("I_MPI_OFI_PROVIDER", "tcp"), ("I_MPI_PIN", "off")],
        ..peer(PRELOADED[1], Library::IntelMpi)
    },
    Peer { mca: &[OB1, SM_AND_TCP, ("osc", "^ucx")], ..peer(STOCK, Library::OpenMpi5) },
    Peer {
        mca: &[
            OB1,
            ("osc", "rdma"),
            ("btl", "self,sm,tcp,ofi"),
            ("opal_common_ofi_provider_include", RXM),
        ],
        environment: &[("FI_PROVIDER", RXM)],
        ..peer("openmpi5-ofi", Library::OpenMpi5)
    },
    Peer { mca: UCX, ..peer("openmpi5-ucx", Library::OpenMpi5) },
    Peer { crosses_hosts: false, ..peer("openmpi4", Library::OpenMpi4) },
    Peer { mca: &[("osc", "pt2pt")], ..peer("openmpi4-pt2pt", Library::OpenMpi4) },
    Peer { mca: UCX, ..peer("openmpi4-ucx", Library::OpenMpi4) },
    peer("mpich-ucx", Library::Mpich),
    Peer { environment: MPICH_OFI, ..peer("mpich-ofi", Library::Mpich) },
    Peer { environment: INTEL_TCP, ..peer("intel-mpi", Library::IntelMpi) },
];

/// Those that run whole programs, on Debian's libraries.
pub const ENTRANTS: [Peer; 5] = [
    Peer { mca: &[OB1], ..peer(OURS, Library::OpenMpi4) },
    Peer { mca: &[OB1], ..peer(SHARE_HEAP, Library::OpenMpi4) },
    Peer { mca: &[OB1], crosses_hosts: false, ..peer("openmpi4", Library::OpenMpi4) },
    Peer { mca: &[OB1, ("osc", "sm,pt2pt")], ..peer("openmpi4-pt2pt", Library::OpenMpi4) },
    peer("mpich", Library::Mpich),
];
