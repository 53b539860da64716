//! Tells the signals that stop a container from those that may only ask it to reload.

/// Linux's signals, from number 1.
const NAMES: [&str; 31] = [
    "HUP", "INT", "QUIT", "ILL", "TRAP", "ABRT", "BUS", "FPE", "KILL", "USR1", "SEGV", "USR2", "PIPE",
    "ALRM", "TERM", "STKFLT", "CHLD", "CONT", "STOP", "TSTP", "TTIN", "TTOU", "URG", "XCPU", "XFSZ",
    "VTALRM", "PROF", "WINCH", "IO", "PWR", "SYS",
];
/// The real-time signals as Docker numbers them, whatever the C library.
const RTMIN: i32 = 34;
const RTMAX: i32 = 64;

/// Whether `signal`, from a `kill` event, is SIGKILL or the container's `stop_signal`, which is empty for SIGTERM.
pub fn is_stop_signal(signal: &str, stop_signal: &str) -> bool {
    let stop = if stop_signal.is_empty() { Some(libc::SIGTERM) } else { number(stop_signal) };
    number(signal).is_some_and(|signal| signal == libc::SIGKILL || Some(signal) == stop)
}

fn number(signal: &str) -> Option<i32> {
    let name = signal.to_uppercase();
    let name = name.trim_start_matches("SIG");
    let real_time = |(base, number): (&str, i32)| match name.strip_prefix(base)? {
        "" => Some(number),
        offset => number.checked_add(offset.parse().ok()?),
    };
    (name.parse().ok())
        .or_else(|| (1..).zip(NAMES).find_map(|(number, known)| (known == name).then_some(number)))
        .or_else(|| [("RTMIN", RTMIN), ("RTMAX", RTMAX)].into_iter().find_map(real_time))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stop_signal_is_known_by_any_of_its_names() {
        let stops = [
            ("15", ""),
            ("3", "SIGQUIT"),
            ("3", "3"),
            ("30", "pwr"),
            ("37", "SIGRTMIN+3"),
            ("63", "RTMAX-1"),
        ];
        for (signal, stop_signal) in stops {
            assert!(is_stop_signal(signal, stop_signal) && is_stop_signal("9", stop_signal), "{stop_signal}");
            assert!(!is_stop_signal("1", stop_signal), "{stop_signal}");
        }
        assert!(!is_stop_signal("3", "") && !is_stop_signal("", "unknown"));
    }
}
