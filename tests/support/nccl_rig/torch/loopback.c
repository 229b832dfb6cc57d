/* PyTorch's store listens on every interface, and has no setting for that. */
#include <netinet/in.h>
#include <sys/socket.h>

#include "../cuda/api.h"
#include "../cuda/imports.h"

static int bind_to_loopback(int socket, const struct sockaddr *address, socklen_t length) {
    if (address->sa_family == AF_INET) {
        struct sockaddr_in own = *(const struct sockaddr_in *)address;
        if (own.sin_addr.s_addr == htonl(INADDR_ANY)) own.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
        return bind(socket, (struct sockaddr *)&own, sizeof own);
    }
    if (address->sa_family == AF_INET6) {
        /* Clients that are given 127.0.0.1 or "localhost" both reach ::ffff:127.0.0.1. */
        static const struct in6_addr MAPPED = {.s6_addr = {[10] = 0xff, 0xff, 127, 0, 0, 1}};
        struct sockaddr_in6 own = *(const struct sockaddr_in6 *)address;
        if (IN6_IS_ADDR_UNSPECIFIED(&own.sin6_addr)) own.sin6_addr = MAPPED;
        return bind(socket, (struct sockaddr *)&own, sizeof own);
    }
    return bind(socket, address, length);
}

EXPORTED void listen_only_on_loopback(void *library) { redirect_import(library, "bind", bind_to_loopback); }
