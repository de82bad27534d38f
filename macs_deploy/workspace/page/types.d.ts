// What the server sends and takes. Its side is in views.py and routes.py.

export type Point = [number, number];
export type Tool = "join" | "split" | "paint" | "erase" | "not_a_cell" | "unsure";
export type Action = "stroke" | "undo" | "redo" | "accept" | "skip" | "reject";
export type PatchStatus = "open" | "started" | "skipped" | "accepted" | "changed" | "rejected";

export interface Stroke { tool: Tool; points: Point[]; radius: number }
export interface Entry { id: string; tab: string; name: string; action: Action; stroke?: Stroke; seconds: number }
export interface Deed { key: string; seen: number; start: string; entry: Entry }
export interface Outcome { patch: Patch; notice: string }

export interface Card {
  key: string; status: PatchStatus; owner: string | null; audit: boolean;
  z: number; y: number; x: number;
}
export interface Patch extends Card {
  seen: number; start: string; model: string;
  width: number; height: number; margin: number; scale: number;
  /** The sections, rows and columns of the context that lie in the volume. */
  real: [Point, Point, Point];
  can_undo: boolean; can_redo: boolean; layers: string;
}

export interface Job {
  kind: string; state: "running" | "done" | "failed" | "stopped"; stage: string; error: string;
  share: number | null; left_s: number | null; address?: string;
}
export interface Status {
  project: string; model: string; undone: string; cannot_learn: string; exhausted: boolean;
  accepted: number; unlearnt: number; learn_after: number; present: string[];
  jobs: Record<string, Job | undefined>;
  patch?: { key: string; seen: number; others: string[] };
}

export type Metric = "vi_merges" | "vi_splits" | "dice";
export type Round = { round: number } & Record<Metric, number> & Record<`${Metric}_interval`, Point>;
export interface Quality { patches: number; confidence: number; verdict?: string; rounds: Round[] }
export interface Comparison {
  key: string; section: number; first: number; last: number; whole: boolean; before: string; after: string;
}
export interface Overview {
  volume: { name: string; shape: number[] };
  people: { name: string; accepted: number; seconds: number }[];
  rounds: number;
  patches: (Card & { version: string })[];
  quality: Quality | null;
  comparison: Comparison | null;
  outputs: Record<string, string | undefined>;
}
