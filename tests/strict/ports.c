/* The NICs of this host, and the networks that they are on. */
#include <ifaddrs.h>
#include <net/if.h>
#include <stdio.h>

#include "strict.h"

/* An interface lends a NIC its address and its subnet. No traffic goes over it. */
static size_t list_subnets(struct port *ports, size_t room) {
    struct ifaddrs *all;
    size_t count = 0;
    if (getifaddrs(&all)) crash("to work without a list of interfaces");
    for (struct ifaddrs *one = all; one && count < room; one = one->ifa_next) {
        if (!one->ifa_addr || one->ifa_addr->sa_family != AF_INET || one->ifa_flags & IFF_LOOPBACK) continue;
        struct sockaddr_in *address = (void *)one->ifa_addr, *mask = (void *)one->ifa_netmask;
        size_t place = setting("STRICT_REVERSED", 0) ? 0 : count;
        memmove(&ports[place + 1], &ports[place], (count++ - place) * sizeof *ports);
        ports[place] = (struct port){.address = *address, .network = address->sin_addr.s_addr & mask->sin_addr.s_addr};
    }
    freeifaddrs(all);
    return count;
}

size_t list_ports(struct port ports[MAX_PORTS]) {
    size_t count = profile->has_port_per_network ? list_subnets(ports, MAX_PORTS / 2) : 0;
    if (count == 0) ports[count++] = (struct port){0};
    for (size_t i = 0; i < count; i++) snprintf(ports[i].name, sizeof ports[i].name, "strict%zu", i);
    if (!profile->core || !setting("FI_OFI_RXM_USE_SRX", 0)) return count;

    /* Each NIC has a second domain, whose connections are of another type. */
    for (size_t i = 0; i < count; i++) {
        struct port *twin = &ports[count + i];
        *twin = (struct port){.address = ports[i].address, .network = ~ports[i].network};
        snprintf(twin->name, sizeof twin->name, "strict%zu-xrc", i);
    }
    return 2 * count;
}
