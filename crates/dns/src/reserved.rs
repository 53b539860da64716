//! Names that a container cannot have in DNS, because they mean something else.
//!
//! The rules look only at the name, never at what an outside resolver says. So they hold while resolvers are down, and
//! nobody can take a cluster's traffic by registering `db.shop` on the internet.

use std::net::IpAddr;

/// No name under these domains resolves to a container, not even `tasks.com`.
const ORIGINAL_DOMAINS: &str = "arpa com edu gov int mil net org";

/// Newer top-level domains that programs commonly call. Most of the others are ordinary words such as `shop` and
/// `blog`, and are left to Compose projects.
const COMMON_DOMAINS: &str = "app aws biz cloud dev goog google info microsoft mobi name page pro xyz";

/// Special-use domains (RFC 6761, 6762, 7686 and 9476), and those that private networks commonly use.
const PRIVATE_DOMAINS: &str =
    "alt consul corp example home internal intranet invalid lan local localdomain localhost onion private";

const COUNTRY_DOMAINS: &str = "\
    ac ad ae af ag ai al am ao aq ar as at au aw ax az ba bb bd be bf bg bh bi bj bm bn bo br bs bt bv bw by bz \
    ca cc cd cf cg ch ci ck cl cm cn co cr cu cv cw cx cy cz de dj dk dm do dz ec ee eg er es et eu fi fj fk fm \
    fo fr ga gb gd ge gf gg gh gi gl gm gn gp gq gr gs gt gu gw gy hk hm hn hr ht hu id ie il im in io iq ir is \
    it je jm jo jp ke kg kh ki km kn kp kr kw ky kz la lb lc li lk lr ls lt lu lv ly ma mc md me mg mh mk ml mm \
    mn mo mp mq mr ms mt mu mv mw mx my mz na nc ne nf ng ni nl no np nr nu nz om pa pe pf pg ph pk pl pm pn pr \
    ps pt pw py qa re ro rs ru rw sa sb sc sd se sg sh si sj sk sl sm sn so sr ss st su sv sx sy sz tc td tf tg \
    th tj tk tl tm tn to tr tt tv tw tz ua ug uk us uy uz va vc ve vg vi vn vu wf ws ye yt za zm zw";

/// What `/etc/hosts` usually calls the loopback addresses.
const LOOPBACK_NAMES: &str = "localhost localhost4 localhost6 ip6-localhost ip6-loopback";

fn lists(list: &str, word: &str) -> bool {
    list.split(' ').any(|entry| entry == word)
}

/// Whether `name` is `domain`, or is under it.
fn is_within(name: &str, domain: &str) -> bool {
    name.strip_suffix(domain).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
}

pub fn is_localhost(name: &str) -> bool {
    is_within(name, "localhost")
}

pub fn is_original_domain(name: &str) -> bool {
    lists(ORIGINAL_DOMAINS, name)
}

/// Whether `name`, in lower case, may refer to something outside the cluster. `host_domains` are the search domains
/// of the host.
pub fn is_outside(name: &str, host_domains: &[String]) -> bool {
    let Some((rest, last)) = name.rsplit_once('.') else {
        return lists(LOOPBACK_NAMES, name) || named_address(name).is_some();
    };
    // No top-level domain is a number, so a name such as `web.v1.2` cannot exist outside the cluster.
    if last.bytes().all(|byte| byte.is_ascii_digit()) {
        return false;
    }
    rest.contains('.')
        || last.starts_with("xn--")
        || (last.len() == 2 && lists(COUNTRY_DOMAINS, last))
        || [ORIGINAL_DOMAINS, COMMON_DOMAINS, PRIVATE_DOMAINS].iter().any(|list| lists(list, last))
        || host_domains.iter().any(|domain| is_within(name, domain))
}

/// A name for any address: `ip-10-32-0-2`.
pub fn address_name(address: IpAddr) -> String {
    let text = format!("ip-{address}").replace(['.', ':'], "-");
    if text.ends_with('-') { text + "0" } else { text }
}

/// The reverse of [`address_name`].
pub fn named_address(name: &str) -> Option<IpAddr> {
    let text = name.strip_prefix("ip-")?;
    text.replace('-', ".").parse().or_else(|_| text.replace('-', ":").parse()).ok()
}
