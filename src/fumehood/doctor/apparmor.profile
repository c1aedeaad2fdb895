# Lets fumehood's keeper, and what it starts, create user namespaces. It restricts nothing: the
# confining is done by bubblewrap and seccomp. Children inherit it, so that a stricter profile for
# bwrap cannot take the capabilities that Chromium's own sandbox needs.
abi <abi/4.0>,

profile fumehood /usr/local/libexec/fumehood/env flags=(attach_disconnected, mediate_deleted) {
  allow userns,
  allow capability,
  allow file rwlkm /{**,},
  allow ix /**,
  allow network,
  allow unix,
  allow ptrace,
  allow signal,
  allow mqueue,
  allow mount,
  allow umount,
  allow pivot_root,
}
