"""What lvs, thin_dump and thin_delta print."""

CHUNK = 65536
HEAD = '<superblock uuid="" time="2" transaction="7" data_block_size="128" nr_data_blocks="0">'
DELTA = f"""{HEAD}
  <diff left="2" right="3">
    <same begin="0" length="2"/>
    <different begin="2" length="1"/>
    <left_only begin="3" length="2"/>
    <right_only begin="9" length="1"/>
  </diff>
</superblock>
"""
DUMP = f"""{HEAD}
  <def name="17">
    <range_mapping origin_begin="20" data_begin="50" length="5" time="0"/>
  </def>
  <device dev_id="3" mapped_blocks="10" transaction="0" creation_time="0" snap_time="1">
    <range_mapping origin_begin="0" data_begin="8" length="3" time="0"/>
    <single_mapping origin_block="3" data_block="2" time="1"/>
    <ref name="17"/>
    <single_mapping origin_block="68719476736" data_block="3" time="1"/>
  </device>
</superblock>
"""


def row(name, **fields):
    return {
        **dict.fromkeys(["lv_tags", "origin", "metadata_lv", "transaction_id"], ""),
        **dict.fromkeys(["data_percent", "metadata_percent"], ""),
        "vg_name": "vg",
        "lv_name": name,
        "lv_uuid": name,
        "lv_attr": "Vwi---tz--",
        "lv_size": "4194304",
        "lv_kernel_major": "-1",
        "lv_kernel_minor": "-1",
        "segtype": "thin",
        "pool_lv": "pool",
        "thin_id": "1",
        "chunk_size": "0",
        **fields,
    }
