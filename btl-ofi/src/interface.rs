//! Chooses among one provider's interfaces.
//!
//! Rail `i` of a process talks to rail `i` of its peers, so all must put their networks in the same
//! order. Nearness therefore decides only among the interfaces of one network.

use std::{cmp::Reverse, fmt, fs, net::IpAddr, path::PathBuf, process};

use ipnet::IpNet;
use nix::{
    ifaddrs::getifaddrs, sched::sched_getaffinity, sys::socket::SockaddrStorage, unistd::Pid,
};

use crate::{Config, pci, quirks::Networks};

/// One of libfabric's domains, with one of its addresses.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interface {
    /// Such as `eth0` or `mlx5_0`.
    pub name: String,
    /// libfabric's name for the fabric: a subnet, where there are any.
    pub network: String,
    /// Its IP address, if it is known by one.
    pub ip: Option<IpAddr>,
    /// Its PCI address, if the provider tells.
    pub pci: Option<String>,
}

/// How likely an interface is to lead to other hosts, best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Scope {
    Ipv4OrNative,
    Ipv6,
    LinkLocal,
    Loopback,
}

/// What the interfaces of one network have in common. Its order is that of the networks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Network {
    /// Where libfabric first lists the fabric.
    fabric: usize,
    /// Its domains have another type of connection than the fabric's first.
    is_variant: bool,
    segment: Segment,
}

/// The part of a fabric that an interface is sure to reach.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Segment {
    Whole,
    /// By address, since hosts may list their NICs in different orders.
    Subnet(IpNet),
    /// Only the same NIC of other hosts, by where libfabric first lists it.
    Nic(usize),
}

/// Where an interface is attached, best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Attachment {
    /// A device with this nearness to the process's GPU.
    ByGpu(Reverse<usize>),
    /// A device that is local to all the CPUs that this process may use.
    Near,
    /// Another device.
    Far,
    /// No device: a bridge or a tunnel, such as a container runtime makes alike on every host.
    Virtual,
}

impl Interface {
    /// Whether it leads to this host only.
    pub fn is_loopback(&self) -> bool {
        self.scope() == Scope::Loopback
    }

    /// Whether `subnet` is one in CIDR notation that holds its address. Host bits may be set.
    fn is_in_subnet(&self, subnet: &str) -> bool {
        self.ip.zip(subnet.parse::<IpNet>().ok()).is_some_and(|(ip, subnet)| subnet.contains(&ip))
    }

    /// Its name without the suffix by which verbs lists a NIC again, for XRC connections.
    fn nic(&self) -> &str {
        self.name.strip_suffix("-xrc").unwrap_or(&self.name)
    }

    /// Its network, as one of `all` on a host that has these `subnets`.
    fn network_among(&self, all: &[Self], networks: Networks, subnets: &[IpNet]) -> Network {
        let first = |is_like: &dyn Fn(&Self) -> bool| all.iter().position(is_like).unwrap_or(0);
        let fabric = first(&|other| other.network == self.network);
        let is_xrc = |interface: &Self| interface.nic() != interface.name;
        // Every link has the same link-local subnet.
        let ip = self.ip.filter(|_| self.scope() != Scope::LinkLocal);
        let segment = match (networks, subnets.iter().find(|subnet| Some(subnet.addr()) == ip)) {
            (Networks::ByFabric, _) => Segment::Whole,
            (Networks::BySubnet, Some(subnet)) => Segment::Subnet(subnet.trunc()),
            (Networks::BySubnet, None) => Segment::Nic(first(&|other| other.nic() == self.nic())),
        };
        Network { fabric, is_variant: is_xrc(self) != is_xrc(&all[fabric]), segment }
    }

    fn scope(&self) -> Scope {
        match self.ip {
            Some(ip) if ip.is_loopback() => Scope::Loopback,
            Some(IpAddr::V4(ip)) if ip.is_link_local() => Scope::LinkLocal,
            Some(IpAddr::V6(ip)) if ip.is_unicast_link_local() => Scope::LinkLocal,
            Some(IpAddr::V6(_)) => Scope::Ipv6,
            _ => Scope::Ipv4OrNative,
        }
    }

    /// Asks the kernel where it is attached, in a process whose GPU has this PCI address.
    pub fn attachment(&self, gpu: Option<&str>) -> Attachment {
        let on_bus = |pci: &str| PathBuf::from(format!("/sys/bus/pci/devices/{pci}"));
        let device = match &self.pci {
            Some(pci) => Some(on_bus(pci)),
            None => ["net", "infiniband"]
                .iter()
                .map(|class| PathBuf::from(format!("/sys/class/{class}/{}/device", self.name)))
                .find(|device| device.exists()),
        };
        let Some(device) = device else {
            // A bond or a VLAN has no device of its own, but stands on some.
            return if self.stands_on_a_device() { Attachment::Far } else { Attachment::Virtual };
        };
        if let Some(nearness) = gpu.and_then(|gpu| pci::nearness(&on_bus(gpu), &device)) {
            return Attachment::ByGpu(Reverse(nearness));
        }
        let local = fs::read_to_string(device.join("local_cpulist")).unwrap_or_default();
        let near = sched_getaffinity(Pid::from_raw(0)).is_ok_and(|allowed| {
            (0..nix::sched::CpuSet::count())
                .all(|cpu| allowed.is_set(cpu) != Ok(true) || lists_cpu(&local, cpu))
        });
        if near { Attachment::Near } else { Attachment::Far }
    }

    fn stands_on_a_device(&self) -> bool {
        fn below(interface: PathBuf) -> bool {
            fs::read_dir(interface).into_iter().flatten().flatten().any(|entry| {
                let name = entry.file_name();
                name == "device"
                    || (name.as_encoded_bytes().starts_with(b"lower_") && below(entry.path()))
            })
        }
        below(format!("/sys/class/net/{}", self.name).into())
    }
}

/// Each IP address of this host, with the length of its subnet's prefix.
fn subnets() -> Vec<IpNet> {
    let ip = |address: SockaddrStorage| match address.as_sockaddr_in() {
        Some(address) => Some(IpAddr::from(address.ip())),
        None => Some(address.as_sockaddr_in6()?.ip().into()),
    };
    (getifaddrs().into_iter().flatten())
        .filter_map(|entry| IpNet::with_netmask(ip(entry.address?)?, ip(entry.netmask?)?).ok())
        .collect()
}

/// Whether a list such as `0-3,8` holds `cpu`.
fn lists_cpu(list: &str, cpu: usize) -> bool {
    list.trim().split(',').any(|range| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        matches!((first.parse(), last.parse()), (Ok(first), Ok(last)) if (first..=last).contains(&cpu))
    })
}

/// Which interfaces the user allows. Each entry of a list is a name or a subnet.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Filter<'a> {
    /// Only these, best first.
    Include(Vec<&'a str>),
    /// All but these. As in Open MPI, a name also stands for all names that start with it.
    Exclude(Vec<&'a str>),
}

impl<'a> Filter<'a> {
    /// What the settings allow of one provider's interfaces.
    pub fn new(config: &'a Config, over_ip: bool, interfaces: &[Interface]) -> Self {
        if let Some(list) = &config.interface {
            return Self::Include(list.split(',').map(str::trim).collect());
        }
        // Open MPI's TCP transport warns of a malformed subnet, or one that this host is not on, and goes
        // on without it. A job that runs with such a list must run with us too.
        let counts = |entry: &&str| {
            entry.starts_with(char::is_alphabetic)
                || interfaces.iter().any(|interface| interface.is_in_subnet(entry))
        };
        let entries = |list: &'a [String]| -> Vec<_> {
            list.iter().map(String::as_str).filter(|entry| over_ip && counts(entry)).collect()
        };
        match entries(&config.tcp_include) {
            none if none.is_empty() => Self::Exclude(entries(&config.tcp_exclude)),
            included => Self::Include(included),
        }
    }

    /// The place of one of `all` in the user's order, or `None` if it is not allowed.
    fn place(&self, interface: &Interface, all: &[Interface]) -> Option<usize> {
        match self {
            Self::Include(list) => list.iter().position(|&entry| {
                entry == interface.name
                    || entry == interface.network
                    || interface.is_in_subnet(entry)
            }),
            Self::Exclude(list) => {
                // An excluded subnet rules out the other addresses of its interface too.
                let addresses = all.iter().filter(|other| other.name == interface.name);
                let excludes = |entry: &&str| {
                    interface.name.starts_with(entry)
                        || addresses.clone().any(|address| address.is_in_subnet(entry))
                };
                (!list.iter().any(excludes)).then_some(0)
            }
        }
    }
}

impl fmt::Display for Filter<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Include(list) => write!(f, "{}", list.join(",")),
            Self::Exclude(list) => write!(f, "outside {}", list.join(",")),
        }
    }
}

/// The indices of the interfaces to use, best first.
pub fn choose(
    interfaces: &[Interface],
    networks: Networks,
    filter: &Filter<'_>,
    gpu: Option<String>,
) -> Vec<usize> {
    let attachments: Vec<_> =
        interfaces.iter().map(|each| each.attachment(gpu.as_deref())).collect();
    let subnets = if networks == Networks::BySubnet { subnets() } else { Vec::new() };
    rank(interfaces, &attachments, (networks, &subnets), filter, process::id() as usize)
}

/// `turn` differs between the processes of a host, and spreads them over equally good interfaces.
fn rank(
    interfaces: &[Interface],
    attachments: &[Attachment],
    (networks, subnets): (Networks, &[IpNet]),
    filter: &Filter<'_>,
    turn: usize,
) -> Vec<usize> {
    let is_listed = matches!(filter, Filter::Include(_));
    let mut ranked: Vec<_> = (interfaces.iter().zip(attachments).enumerate())
        .filter_map(|(index, (interface, &attachment))| {
            let network = interface.network_among(interfaces, networks, subnets);
            let is_virtual = attachment == Attachment::Virtual;
            let scope = interface.scope();
            let merit = (scope >= Scope::LinkLocal, is_virtual, scope, network, attachment);
            Some(((filter.place(interface, interfaces)?, merit), index))
        })
        .collect();
    ranked.sort();
    // A bridge beside a device is no second rail: it seldom leads to the other hosts.
    let kind =
        |index: usize| (interfaces[index].scope(), attachments[index] == Attachment::Virtual);
    let mut chosen: Vec<usize> = Vec::new();
    for equals in ranked.chunk_by(|a, b| a.0 == b.0) {
        let start = chosen.len();
        for &(_, index) in equals {
            let interface = &interfaces[index];
            let is_new = chosen.iter().all(|&other| interfaces[other].nic() != interface.nic());
            let is_as_good =
                is_listed || chosen.first().is_none_or(|&best| kind(best) == kind(index));
            if is_new && is_as_good {
                chosen.push(index);
            }
        }
        let added = &mut chosen[start..];
        added.rotate_left(turn.checked_rem(added.len()).unwrap_or(0));
    }
    chosen
}

#[cfg(test)]
mod tests {
    use super::{Attachment::*, *};

    /// Each entry is a name, a subnet or another network's name, and an attachment.
    fn names(host: &[(&str, &str, Attachment)], wanted: Option<&str>, turn: usize) -> Vec<String> {
        let config = Config { interface: wanted.map(Into::into), ..Config::default() };
        names_under(host, &config, true, turn)
    }

    fn names_under(
        host: &[(&str, &str, Attachment)],
        config: &Config,
        over_ip: bool,
        turn: usize,
    ) -> Vec<String> {
        let interfaces: Vec<_> = (host.iter())
            .map(|&(name, network, _)| Interface {
                name: name.into(),
                network: network.into(),
                ip: network.split_once('/').map(|(ip, _)| ip.parse().unwrap()),
                pci: None,
            })
            .collect();
        let attachments: Vec<_> = host.iter().map(|entry| entry.2).collect();
        let filter = Filter::new(config, over_ip, &interfaces);
        let chosen = rank(&interfaces, &attachments, (Networks::ByFabric, &[]), &filter, turn);
        chosen.into_iter().map(|index| interfaces[index].name.clone()).collect()
    }

    const HOST: &[(&str, &str, Attachment)] = &[
        ("lo", "127.0.0.1/32", Virtual),
        ("veth0", "fe80::/64", Virtual),
        ("docker0", "172.17.0.0/16", Virtual),
        ("eth0", "fd00::/64", Far),
        ("eth0", "10.0.0.0/24", Far),
        ("eth1", "10.0.1.0/24", Near),
    ];

    #[test]
    fn devices_come_first_and_nearness_does_not_reorder_networks() {
        assert_eq!(names(HOST, None, 1), ["eth0", "eth1"]);
        assert_eq!(names(&HOST[..4], None, 1), ["eth0"]);
    }

    #[test]
    fn loopback_serves_only_when_it_is_alone_or_named() {
        assert_eq!(names(&HOST[..1], None, 0), ["lo"]);
        assert_eq!(names(HOST, Some("lo"), 0), ["lo"]);
    }

    #[test]
    fn the_users_list_of_names_and_subnets_sets_the_order() {
        assert_eq!(names(HOST, Some("10.0.1.0/24, eth0"), 0), ["eth1", "eth0"]);
        assert!(names(HOST, Some("ib0"), 0).is_empty());
    }

    fn tcp_lists(include: &str, exclude: &str) -> Config {
        let list = |text: &str| text.split_terminator(',').map(Into::into).collect();
        Config { tcp_include: list(include), tcp_exclude: list(exclude), ..Config::default() }
    }

    #[test]
    fn the_tcp_lists_mean_what_they_mean_to_open_mpi() {
        let cases: [(_, _, &[&str]); 9] = [
            ("eth1", "", &["eth1"]),
            ("10.0.1.77/24", "eth1", &["eth1"]),
            ("10.0.0.0/8", "", &["eth0", "eth1"]),
            ("192.168.0.0/16,172.16.0.0/12", "", &["docker0"]),
            ("192.168.0.0/16,10.0.0.1,^eth1", "eth0", &["eth1"]),
            ("ib0", "", &[]),
            ("", "127.0.0.1/8,sppp", &["eth0", "eth1"]),
            ("", "10.0.0.0/24", &["eth1"]),
            ("", "lo,eth", &["docker0"]),
        ];
        for (include, exclude, expected) in cases {
            let chosen = names_under(HOST, &tcp_lists(include, exclude), true, 0);
            assert_eq!(chosen, expected, "include {include}, exclude {exclude}");
        }
    }

    #[test]
    fn the_tcp_lists_yield_to_our_own_and_leave_other_networks_alone() {
        let config = Config { interface: Some("eth0".into()), ..tcp_lists("eth1", "eth0") };
        assert_eq!(names_under(HOST, &config, true, 0), ["eth0"]);
        let nic = [("mlx5_0", "IB-0xfe80", Near)];
        assert_eq!(names_under(&nic, &tcp_lists("eth1", "mlx"), false, 0), ["mlx5_0"]);
    }

    #[test]
    fn processes_share_out_the_near_interfaces_of_a_network() {
        let host = [("cxi0", "cxi", Far), ("cxi1", "cxi", Near), ("cxi2", "cxi", Near)];
        assert_eq!(names(&host, None, 40), ["cxi1", "cxi2", "cxi0"]);
        assert_eq!(names(&host, None, 41), ["cxi2", "cxi1", "cxi0"]);
    }

    #[test]
    fn the_nic_nearest_to_the_gpu_comes_before_those_near_the_cpu() {
        let by_gpu = |nearness| ByGpu(Reverse(nearness));
        let host = [("cxi0", "cxi", Near), ("cxi1", "cxi", by_gpu(1)), ("cxi2", "cxi", by_gpu(3))];
        assert_eq!(names(&host, None, 41), ["cxi2", "cxi1", "cxi0"]);
    }

    /// What two processes choose among near NICs with one fabric name. Each has an address with a prefix, or none.
    fn verbs_choices(host: &[(&str, &str)]) -> [String; 2] {
        let subnet = |address: &str| address.parse::<IpNet>().ok();
        let subnets: Vec<_> = host.iter().filter_map(|(_, address)| subnet(address)).collect();
        let interfaces: Vec<_> = (host.iter())
            .map(|&(name, address)| Interface {
                name: name.into(),
                network: "IB-0xfe80000000000000".into(),
                ip: subnet(address).map(|subnet| subnet.addr()),
                pci: None,
            })
            .collect();
        let (near, filter) = (vec![Near; host.len()], Filter::Exclude(Vec::new()));
        [0, 1].map(|turn| {
            let chosen = rank(&interfaces, &near, (Networks::BySubnet, &subnets), &filter, turn);
            chosen.iter().map(|&index| host[index].0).collect::<Vec<_>>().join(",")
        })
    }

    #[test]
    fn verbs_nics_are_shared_out_only_within_a_subnet() {
        let host = [("a", "10.2.0.1/16"), ("b", "10.1.0.1/16"), ("c", "10.1.7.1/16")];
        assert_eq!(verbs_choices(&host), ["b,c,a", "c,b,a"]);
    }

    #[test]
    fn verbs_nics_without_a_subnet_are_not_shared_out() {
        assert_eq!(verbs_choices(&[("a", ""), ("b", "")]), ["a,b"; 2]);
        assert_eq!(verbs_choices(&[("a", "fe80::1/64"), ("b", "fe80::2/64")]), ["a,b"; 2]);
        assert_eq!(verbs_choices(&[("a", ""), ("b", ""), ("b", "10.1.0.1/16")]), ["b,a"; 2]);
    }

    #[test]
    fn a_nic_counts_once_with_the_type_of_connection_that_is_listed_first() {
        let (plain, xrc) = (("a", "10.1.0.1/16"), ("a-xrc", "10.1.0.1/16"));
        assert_eq!(verbs_choices(&[plain, xrc]), ["a"; 2]);
        assert_eq!(verbs_choices(&[xrc, plain]), ["a-xrc"; 2]);
    }

    #[test]
    fn the_kernels_cpu_lists_are_understood() {
        let listed: Vec<_> = (0..10).filter(|&cpu| lists_cpu("0-2,8\n", cpu)).collect();
        assert_eq!(listed, [0, 1, 2, 8]);
        assert!(!lists_cpu("", 0));
    }
}
