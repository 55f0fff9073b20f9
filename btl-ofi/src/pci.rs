//! How near two PCI devices are to each other, by sysfs. What cannot be read counts as far.

use std::{fs, path::Path};

/// How many bridges lead to both, the host's included. It is zero if they share only their NUMA node.
pub fn nearness(a: &Path, b: &Path) -> Option<usize> {
    let (a, b) = (a.canonicalize().ok()?, b.canonicalize().ok()?);
    let shared = a.iter().zip(&b).take_while(|(a, b)| a == b).map(|(name, _)| name);
    let bridges = shared.skip_while(|name| !name.as_encoded_bytes().starts_with(b"pci")).count();
    (bridges > 0 || node(&a)? == node(&b)?).then_some(bridges)
}

/// It is -1 on a host without nodes.
fn node(device: &Path) -> Option<u32> {
    fs::read_to_string(device.join("numa_node")).ok()?.trim().parse().ok()
}

#[cfg(test)]
mod tests {
    use std::{env, process};

    use super::*;

    #[test]
    fn a_switch_is_nearer_than_a_root_and_that_than_a_node() {
        let root = env::temp_dir().join(format!("rsrdma-sysfs-{}", process::id()));
        let device = |path: &str, node: &str| {
            fs::create_dir_all(root.join(path)).unwrap();
            fs::write(root.join(path).join("numa_node"), node).unwrap();
            root.join(path)
        };
        let gpu = device("pci0000:10/port/switch/down0/gpu", "1\n");
        let nics = [
            device("pci0000:10/port/switch/down1/nic", "1\n"),
            device("pci0000:10/other/nic", "1\n"),
            device("pci0000:20/port/nic", "1\n"),
            device("pci0000:90/port/nic", "0\n"),
            device("pci0000:91/port/nic", &"long ".repeat(9999)),
            root.join("missing"),
        ];
        let found = nics.map(|nic| nearness(&gpu, &nic));
        fs::remove_dir_all(root).unwrap();
        assert_eq!(found, [Some(3), Some(1), Some(0), None, None, None]);
    }
}
