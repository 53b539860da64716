//! Traffic control: the qdiscs of links, and the filters on their ingress and egress hooks.

use std::os::fd::{AsRawFd, BorrowedFd};

use netlink_packet_core::DefaultNla;
use netlink_packet_route::{
    RouteNetlinkMessage::{
        DelQueueDiscipline, DelTrafficFilter, GetQueueDiscipline, GetTrafficFilter, NewQueueDiscipline,
        NewTrafficFilter,
    },
    tc::{TcAttribute, TcBpfFlags, TcFilterBpf, TcFilterBpfOption, TcHandle, TcMessage, TcOption},
};

use super::{CREATE, REPLACE, Routing};
use crate::Result;

const CLSACT: &str = "clsact";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TcHook {
    Ingress,
    Egress,
}

impl TcHook {
    pub const BOTH: [Self; 2] = [Self::Ingress, Self::Egress];

    fn parent(self) -> TcHandle {
        TcHandle { major: u16::MAX, minor: if self == Self::Ingress { 0xfff2 } else { 0xfff3 } }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Qdisc {
    /// A root qdisc that may hold packets back, which `noqueue` does not.
    Queue,
    /// It has filters for the ingress hook only.
    Ingress,
    /// It has filters for both hooks.
    Clsact,
}

/// Where a filter is among those of its hook. The lowest priority runs first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FilterPosition {
    pub priority: u16,
    pub handle: u32,
}

#[derive(Clone, Copy, Debug)]
pub struct Filter {
    pub position: FilterPosition,
    /// The id of its BPF program, if it is a BPF filter.
    pub program: Option<u32>,
}

#[derive(Clone, Copy, Debug)]
pub struct TokenBucket {
    pub bytes_per_second: u64,
    pub burst_bytes: u32,
    pub queue_bytes: u32,
}

impl Routing {
    /// Makes `tbf` the link's root qdisc.
    pub fn set_token_bucket(&mut self, link: u32, bucket: TokenBucket) -> Result<()> {
        // From linux/pkt_sched.h.
        const PARAMETERS: u16 = 1;
        const RATE64: u16 = 4;
        const BURST: u16 = 6;
        const LINK_LAYER_ETHERNET: u8 = 1;
        // A `tc_tbf_qopt`: two rates of 12 bytes each, and then the limit, the buffer and the MTU.
        let mut parameters = vec![0; 36];
        parameters[1] = LINK_LAYER_ETHERNET;
        parameters[8..12]
            .copy_from_slice(&u32::try_from(bucket.bytes_per_second).unwrap_or(u32::MAX).to_ne_bytes());
        parameters[24..28].copy_from_slice(&bucket.queue_bytes.to_ne_bytes());
        let options = [
            (PARAMETERS, parameters),
            (RATE64, bucket.bytes_per_second.to_ne_bytes().into()),
            (BURST, bucket.burst_bytes.to_ne_bytes().into()),
        ];
        let mut message = TcMessage::with_index(link as i32);
        message.header.parent = TcHandle::ROOT;
        let options = options.map(|(kind, value)| TcOption::Other(DefaultNla::new(kind, value)));
        message.attributes = vec![TcAttribute::Kind("tbf".into()), TcAttribute::Options(options.into())];
        self.change(NewQueueDiscipline(message), REPLACE)
    }

    /// Every link's qdiscs, with the link's index.
    pub fn qdiscs(&mut self) -> Result<Vec<(u32, Qdisc)>> {
        self.dump(GetQueueDiscipline(TcMessage::default()), |reply| {
            let NewQueueDiscipline(TcMessage { header, attributes, .. }) = reply else { return None };
            let is = |kind: &str| attributes.contains(&TcAttribute::Kind(kind.into()));
            let qdisc = match header.parent {
                TcHandle::ROOT if !is("noqueue") => Qdisc::Queue,
                TcHandle::INGRESS if is(CLSACT) => Qdisc::Clsact,
                TcHandle::INGRESS => Qdisc::Ingress,
                _ => return None,
            };
            Some((header.index as u32, qdisc))
        })
    }

    pub fn add_clsact(&mut self, link: u32) -> Result<()> {
        self.change(NewQueueDiscipline(clsact(link)), CREATE)
    }

    pub fn delete_clsact(&mut self, link: u32) -> Result<()> {
        self.change(DelQueueDiscipline(clsact(link)), 0)
    }

    pub fn filters(&mut self, link: u32, hook: TcHook) -> Result<Vec<Filter>> {
        let mut query = TcMessage::with_index(link as i32);
        query.header.parent = hook.parent();
        self.dump(GetTrafficFilter(query), |reply| {
            let NewTrafficFilter(TcMessage { header, attributes, .. }) = reply else { return None };
            let position =
                FilterPosition { priority: (header.info >> 16) as u16, handle: header.handle.into() };
            let options = attributes.iter().flat_map(|attribute| match attribute {
                TcAttribute::Options(options) => &options[..],
                _ => &[],
            });
            let mut programs = options.filter_map(|option| match option {
                TcOption::Bpf(TcFilterBpfOption::ProgId(id)) => Some(*id),
                _ => None,
            });
            // Each priority is also listed by itself, without a handle.
            (position.handle != 0).then(|| Filter { position, program: programs.next() })
        })
    }

    /// Adds a filter whose BPF program decides what happens to a packet, or atomically replaces its program.
    pub fn set_bpf_filter(
        &mut self,
        link: u32,
        hook: TcHook,
        position: FilterPosition,
        program: BorrowedFd<'_>,
    ) -> Result<()> {
        let mut message = bpf_filter(link, hook, position);
        let options = [
            TcFilterBpfOption::ProgFd(program.as_raw_fd() as u32),
            TcFilterBpfOption::Flags(TcBpfFlags::DirectAction),
        ];
        message.attributes.push(TcAttribute::Options(options.map(TcOption::Bpf).into()));
        self.change(NewTrafficFilter(message), REPLACE)
    }

    pub fn delete_bpf_filter(&mut self, link: u32, hook: TcHook, position: FilterPosition) -> Result<()> {
        self.change(DelTrafficFilter(bpf_filter(link, hook, position)), 0)
    }
}

fn clsact(link: u32) -> TcMessage {
    let mut message = TcMessage::with_index(link as i32);
    (message.header.parent, message.header.handle) =
        (TcHandle::INGRESS, TcHandle { major: u16::MAX, minor: 0 });
    message.attributes.push(TcAttribute::Kind(CLSACT.into()));
    message
}

fn bpf_filter(link: u32, hook: TcHook, FilterPosition { priority, handle }: FilterPosition) -> TcMessage {
    let mut message = TcMessage::with_index(link as i32);
    (message.header.parent, message.header.handle) = (hook.parent(), handle.into());
    message.header.info = u32::from(priority) << 16 | u32::from((libc::ETH_P_ALL as u16).to_be());
    message.attributes.push(TcAttribute::Kind(TcFilterBpf::KIND.into()));
    message
}
