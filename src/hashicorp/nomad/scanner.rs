//! Finds where a msgpack value ends. Nothing on the wire announces that, and the decoders cannot
//! pause, so asking them again after each read would take quadratic time.

use rmp::Marker;

use crate::error::call::Error;
use crate::error::kind::ErrorKind;

#[derive(Debug, Default)]
pub(crate) struct Scanner {
    /// How many bytes belong to the value so far. It may point beyond what has arrived.
    position: usize,
    /// For each open list or map, how many values it still lacks.
    open: Vec<u64>,
    complete: bool,
}

impl Scanner {
    /// The length of the value at the start of `bytes`, once all of it is there. Until then,
    /// call again with the same bytes and more.
    pub(crate) fn scan(&mut self, bytes: &[u8], limit: usize) -> Result<Option<usize>, Error> {
        while !self.complete {
            let Some((length, children)) =
                bytes.get(self.position..).map(header).transpose()?.flatten()
            else {
                return Ok(None);
            };
            // Each child takes a byte at least.
            if (self.position as u64).saturating_add(length + children) > limit as u64 {
                return Err(Error::new(
                    ErrorKind::ReplyTooLarge,
                    format!("the reply is larger than the limit of {limit} bytes"),
                ));
            }
            self.position += length as usize;
            if let Some(missing) = self.open.last_mut() {
                *missing -= 1;
            }
            if children > 0 {
                self.open.push(children);
            }
            if self.open.len() > MAX_DEPTH {
                return Err(Error::new(
                    ErrorKind::ReplyTooLarge,
                    format!("the reply is nested more than {MAX_DEPTH} deep"),
                ));
            }
            while self.open.pop_if(|missing| *missing == 0).is_some() {}
            self.complete = self.open.is_empty();
        }
        Ok((self.position <= bytes.len()).then(|| std::mem::take(self).position))
    }
}

/// The length of one item without its children, and their number. `None` if bytes are missing.
fn header(bytes: &[u8]) -> Result<Option<(u64, u64)>, Error> {
    let Some((&first, rest)) = bytes.split_first() else { return Ok(None) };
    let count = |width: usize| {
        rest.get(..width)
            .map(|digits| digits.iter().fold(0, |sum, digit| sum << 8 | u64::from(*digit)))
    };
    let payload = |width: usize, extra: u64| {
        count(width).map(|length| (1 + width as u64 + extra + length, 0))
    };
    let container =
        |width: usize, each: u64| count(width).map(|entries| (1 + width as u64, entries * each));
    Ok(match Marker::from_u8(first) {
        Marker::FixPos(_) | Marker::FixNeg(_) | Marker::Null | Marker::True | Marker::False => {
            Some((1, 0))
        }
        Marker::U8 | Marker::I8 => Some((2, 0)),
        Marker::U16 | Marker::I16 | Marker::FixExt1 => Some((3, 0)),
        Marker::FixExt2 => Some((4, 0)),
        Marker::U32 | Marker::I32 | Marker::F32 => Some((5, 0)),
        Marker::FixExt4 => Some((6, 0)),
        Marker::U64 | Marker::I64 | Marker::F64 => Some((9, 0)),
        Marker::FixExt8 => Some((10, 0)),
        Marker::FixExt16 => Some((18, 0)),
        Marker::FixStr(length) => Some((1 + u64::from(length), 0)),
        Marker::Str8 | Marker::Bin8 => payload(1, 0),
        Marker::Str16 | Marker::Bin16 => payload(2, 0),
        Marker::Str32 | Marker::Bin32 => payload(4, 0),
        Marker::Ext8 => payload(1, 1),
        Marker::Ext16 => payload(2, 1),
        Marker::Ext32 => payload(4, 1),
        Marker::FixArray(entries) => Some((1, entries.into())),
        Marker::Array16 => container(2, 1),
        Marker::Array32 => container(4, 1),
        Marker::FixMap(entries) => Some((1, u64::from(entries) * 2)),
        Marker::Map16 => container(2, 2),
        Marker::Map32 => container(4, 2),
        Marker::Reserved => {
            return Err(Error::new(ErrorKind::InvalidReply, "the reply is not msgpack"));
        }
    })
}

const MAX_DEPTH: usize = 64;

#[cfg(test)]
mod tests {
    use rmpv::Value;

    use super::*;

    fn random_value(rng: &mut fastrand::Rng, depth: u32) -> Value {
        let length = [0, 1, 2, 4, 8, 16, 40, 300][rng.usize(..8)];
        match rng.u8(..if depth == 0 { 6 } else { 8 }) {
            0 => Value::Nil,
            1 => (rng.i64(..) >> rng.u32(..64)).into(),
            2 => rng.f64().into(),
            3 => "x".repeat(length).into(),
            4 => vec![0xc1u8; length].into(),
            5 => Value::Ext(1, vec![0x90; length]),
            6 => (0..length.min(20)).map(|_| random_value(rng, depth - 1)).collect(),
            _ => Value::Map(
                (0..length.min(20)).map(|key| (key.into(), random_value(rng, depth - 1))).collect(),
            ),
        }
    }

    #[test]
    fn finds_the_end_however_the_bytes_arrive() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut scanner = Scanner::default();
        for _ in 0..300 {
            let mut bytes = Vec::new();
            rmpv::encode::write_value(&mut bytes, &random_value(&mut rng, 3)).unwrap();
            let length = bytes.len();
            for arrived in (0..length).step_by(rng.usize(1..9)) {
                assert_eq!(scanner.scan(&bytes[..arrived], usize::MAX).unwrap(), None);
            }
            bytes.push(0xc0);
            assert_eq!(scanner.scan(&bytes, length).unwrap(), Some(length));
        }
    }

    #[test]
    fn announced_size_and_depth_are_refused_before_they_arrive() {
        for bytes in
            [&[0xdb, 0xff, 0xff, 0xff, 0xff][..], &[0xdf, 0xff, 0xff, 0xff, 0xff], &[0x91; 65]]
        {
            assert_eq!(
                Scanner::default().scan(bytes, 1 << 20).unwrap_err().kind(),
                ErrorKind::ReplyTooLarge
            );
        }
    }
}
