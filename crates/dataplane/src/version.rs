//! The running kernel's version.

use std::sync::LazyLock;

/// The first that can reject a packet in the prerouting hook, which is how a service without backends refuses.
const OLDEST: (u32, u32) = (5, 9);

fn release() -> String {
    rustix::system::uname().release().to_string_lossy().into_owned()
}

pub fn is_at_least(version: (u32, u32)) -> bool {
    let release = release();
    let mut numbers = release.split(['.', '-']).map(|part| part.parse().unwrap_or(0));
    (numbers.next(), numbers.next()) >= (Some(version.0), Some(version.1))
}

/// A message if the kernel is too old. The agent tries it all the same, because vendors backport features.
pub fn old_kernel() -> Option<&'static str> {
    static MESSAGE: LazyLock<Option<String>> = LazyLock::new(|| {
        let (major, minor) = OLDEST;
        (!is_at_least(OLDEST))
            .then(|| format!("it runs Linux {}, and Selvedge needs {major}.{minor} or later", release()))
    });
    MESSAGE.as_deref()
}
