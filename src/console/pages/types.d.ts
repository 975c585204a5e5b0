// The fields of the protos that the pages use, as the bridge writes them.

/** 64 bits, in decimal. */
type Int64 = string;
/** RFC 3339. */
type Timestamp = string;

export interface Finding {
  severity: string;
  kind: string;
  subject: string;
  connection: string;
  count?: Int64;
  problem: string;
  advice: string;
}

export interface Diagnosis {
  findings: Finding[];
  omitted: number;
}

export interface Trigger {
  name: string;
  connection: string;
  package: string;
  declared_in: string;
  sources: { destination: string; selector: string }[];
  rules: { service: string; filter: string; destination: string; connection: string }[];
  join?: { type: string; key: string };
  retry?: { max_retries: number; delay?: string };
  status: {
    state: string;
    cause: string;
    running: number;
    pending: number;
    throttled_concurrency: number;
    counters?: Record<string, Int64>;
    last_error: string;
    last_error_time?: Timestamp;
  };
}

export interface ReceiverStatus {
  destination: string;
  state: string;
  cause: string;
  waiting: number;
  in_flight: number;
  acknowledged: Int64;
}

export interface Receiver {
  name: string;
  link: string;
  connection: string;
  status: ReceiverStatus;
}

export interface Consumer {
  name: string;
  connection: string;
  destination: string;
  selector: string;
  durable_subscription: string;
  dead_letter_queue: string;
  status?: ReceiverStatus;
}

export interface Connection {
  name: string;
  provider: string;
  healthy: boolean;
  cause: string;
  transacted: boolean;
}

export interface Destination {
  name: string;
  depth: Int64;
  durable_subscriptions: { name: string; depth: Int64 }[];
}

export interface Agent {
  name: string;
  status: {
    sending: boolean;
    paused: string[];
    depth: Int64;
    bytes: Int64;
    oldest_age?: string;
    over_threshold: boolean;
    next_retry_time?: Timestamp;
    last_error: string;
    error_queue: string;
    error_connection: string;
    forwarded: Int64;
    received: Int64;
  };
}

export interface OpenJoin {
  key: string;
  open_time?: Timestamp;
  expire_time?: Timestamp;
  present: string[];
  missing: string[];
}

export interface Message {
  id: string;
  correlation_id: string;
  type: string;
  reply_to: string;
  group_id: string;
  content_type: string;
  priority?: number;
  send_time?: Timestamp;
  expire_time?: Timestamp;
  delivery_time?: Timestamp;
  properties: Record<string, Record<string, string | number | boolean>>;
  /** Base64. */
  body: string;
}

export interface Delivery {
  message: Message;
  delivery_count: number;
  body_size: Int64;
  body_omitted: boolean;
}

export interface DeadLetter {
  message: Message;
  body_size: Int64;
  reason: string;
  error: string;
  origin: string;
  dead_time?: Timestamp;
}

/** What the address says after its `?`. */
export type Params = Record<string, string | undefined>;

export interface Tag {
  name: string;
  classes: string;
  props: Record<string, unknown>;
  children: (Tag | string)[];
}

export type Child = Tag | string | number | false | null | undefined | Child[];

export interface View<Data> {
  /** The entry of the menu that it belongs to, if not its own. */
  under?: string;
  title(params: Params): string;
  /** The parameters that `load` reads. Changing another one only draws again. */
  asks?: string[];
  /** For what is costly to load, or must hold still to be read: it is not polled. */
  still?: boolean;
  /** Shown also while loading and after a failure, so that a wrong entry can be mended. */
  head?(params: Params): Child;
  load(params: Params): Promise<Data>;
  draw(data: Data, params: Params): Child;
}

export interface Column<Row> {
  title: string;
  cell(row: Row): Child;
  kind?: "number" | "actions";
  /** Makes it sortable. */
  order?(row: Row): string | number;
}
